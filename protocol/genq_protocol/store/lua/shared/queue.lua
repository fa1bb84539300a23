-- Putting a job on its queue, and taking it off.
-- Uses: record

-- Every claim looks at this many entries at the front of a queue. A job that lands among them is announced to workers.
local FRONT = 32

local function at_front(key, job) return command('LPUSH', key, job.id) end

local function at_back(key, job) return command('RPUSH', key, job.id) end

-- `push` puts the id in the queue's list, and returns the new length.
local function enqueue(job, push)
    set_status(job, 'queued', 'enqueued_at')
    set(job, {queued = now})
    command('SADD', KEY.queues, KEY.queue .. job.queue)
    if push(KEY.queue .. job.queue, job) <= FRONT then announce(CHANNEL.queued .. job.queue, '') end
end

-- Taking an id out of a queue scans the queue. Once a script has scanned this many entries, it leaves ids where they
-- are, and sweep.lua or the next claim drops them.
local MOST_SCANNED = 100000
local scanned, unswept = 0, {}

local function dequeue(job)
    local key = KEY.queue .. job.queue
    if command('LINDEX', key, 0) == job.id then
        command('LPOP', key)
    elseif scanned < MOST_SCANNED then
        scanned = scanned + command('LLEN', key)
        command('LREM', key, 1, job.id)
    else
        unswept[job.queue] = true
    end
end

local function start_queue_timeout(job)
    if job.patience then command('ZADD', KEY.deadlines, (job.submitted or now) + job.patience, job.id) end
end

local function is_on_queue(job)
    local key = KEY.queue .. job.queue
    return command('LINDEX', key, 0) == job.id or command('LPOS', key, job.id, 'RANK', -1)
end
