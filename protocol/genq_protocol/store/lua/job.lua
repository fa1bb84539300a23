-- A job's record and its transitions. This file and affinity.lua come before every other script but server.lua.
-- Times are milliseconds on Redis's clock; `call.stamp` is the caller's time, in the form RQ displays.

local call = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Our fields live in RQ's job hash, with "genq_" before these names.
local WORDS = {
    'digest', 'group', 'fingerprint',
    'affinity',   -- the same for every turn of a conversation
    'final',      -- the status that it ended with
    'execution',  -- names the current claim: only its holder may write to the log
    'role',       -- 'trial' while it runs alone as a suspect, and 'paused' while another job does
}
local NUMBERS = {
    'format',
    'size',       -- estimated prompt tokens
    'images',
    'ttl',        -- how long the records last once the job has ended
    'patience',   -- the queue timeout
    'submitted', 'queued', 'claimed', 'ended',
    'base',       -- the seq before the log's first event
    'crashes',    -- workers that died or fell silent with it
    'suspicion',  -- those that it may have caused, since it last came through a trial
    'ran',        -- running time under earlier claims
}
local STORED = {'status', 'origin', 'worker_name', 'result_ttl'}
local RQ_FIELDS = #STORED
for _, name in ipairs(WORDS) do STORED[#STORED + 1] = 'genq_' .. name end
for _, name in ipairs(NUMBERS) do STORED[#STORED + 1] = 'genq_' .. name end

local function number(value) return tonumber(value or 0) or 0 end

-- A full Redis refuses a script's first write if that kind of write can take memory, and lets all later ones through.
-- So each script learns here, by writes that change nothing, whether Redis is full, and is then free to finish.
local is_full = type(redis.pcall('SET', KEY.nothing, '', 'XX')) == 'table'
redis.call('DEL', KEY.nothing)
local OUT_OF_MEMORY = 'OOM command not allowed'

-- Everyone who listens also polls, so a user who may not publish is only slower.
local function announce(channel, message) redis.pcall('PUBLISH', channel, message) end

-- nil for an unknown id, a key that is no hash, and an RQ job on a queue that is not ours.
local function load(id)
    if not id:find('^[%w_-]+$') then return nil end
    local values = redis.pcall('HMGET', KEY.job .. id, unpack(STORED))
    if not values[2] or values[2]:sub(1, #QUEUE_PREFIX) ~= QUEUE_PREFIX then return nil end
    local job = {id = id, key = KEY.job .. id, status = values[1], queue = values[2], worker = values[3]}
    for index, name in ipairs(WORDS) do job[name] = values[RQ_FIELDS + index] end
    for index, name in ipairs(NUMBERS) do job[name] = tonumber(values[RQ_FIELDS + #WORDS + index] or '') or false end
    job.ttl = job.ttl or number(values[4]) > 0 and values[4] * 1000 or DEFAULT_TTL
    return job
end

-- A value of false removes the field.
local function set(job, fields)
    for name, value in pairs(fields) do
        job[name] = value
        if value then
            redis.call('HSET', job.key, 'genq_' .. name, value)
        else
            redis.call('HDEL', job.key, 'genq_' .. name)
        end
    end
end

local function set_status(job, status, stamp_field)
    job.status = status
    redis.call('HSET', job.key, 'status', status, stamp_field, call.stamp)
end

local function last_seq(job) return number(job.base) + redis.call('LLEN', KEY.log .. job.id) end

local function append(job, event)
    redis.call('RPUSH', KEY.log .. job.id, event)
    announce(CHANNEL.events .. job.id, event)
end

local function cancel_requested(job) return redis.call('EXISTS', KEY.cancel .. job.id) == 1 end

local function has_live_owner(job)
    return job.status == 'started' and number(redis.call('ZSCORE', KEY.leases, job.id)) > now
end

-- Sets of jobs are scored by when each member expires, and last as long as their last member.
local function tidy(key)
    if key:sub(1, #KEY.canceled) ~= KEY.canceled then  -- reap.lua has more to do with those.
        redis.call('ZREMRANGEBYSCORE', key, '-inf', now / 1000)
    end
    local last = redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]
    if last == 'inf' then
        redis.call('PERSIST', key)
    elseif last then
        redis.call('PEXPIREAT', key, math.ceil(last * 1000))
    end
end

local function enter(key, job, expiry)
    redis.call('ZADD', key, expiry, job.id)
    tidy(key)
end

local function leave_registries(job)
    for _, registry in ipairs({KEY.finished, KEY.failed, KEY.canceled}) do
        redis.call('ZREM', registry .. job.queue, job.id)
    end
end

-- Entries at the front of a queue that a claim may leave for other workers, so any of them may be one to take.
local FRONT = 32

local function enqueue(job, push)
    set_status(job, 'queued', 'enqueued_at')
    set(job, {queued = now})
    redis.call('SADD', KEY.queues, KEY.queue .. job.queue)
    if redis.call(push, KEY.queue .. job.queue, job.id) <= FRONT then
        announce(CHANNEL.queued .. job.queue, '')
    end
end

-- Taking an id out of a queue scans the queue. Once a script has scanned its fill, ids are left where they are, for
-- sweep.lua or the next claim to drop.
local MOST_SCANNED = 100000
local scanned, unswept = 0, {}

local function dequeue(job)
    local key = KEY.queue .. job.queue
    if redis.call('LINDEX', key, 0) == job.id then
        redis.call('LPOP', key)
    elseif scanned < MOST_SCANNED then
        scanned = scanned + redis.call('LLEN', key)
        redis.call('LREM', key, 1, job.id)
    else
        unswept[job.queue] = true
    end
end

-- Start a new run with an empty log, whose seq goes on from the old one.
local function open(job)
    set(job, {base = last_seq(job), submitted = now})
    if job.ended then
        set(job, {ended = false, final = false, fingerprint = false, crashes = false, suspicion = false, ran = false})
        redis.call('HDEL', job.key, 'started_at', 'ended_at', 'worker_name')
        redis.call('PERSIST', job.key)
        leave_registries(job)
    end
    redis.call('DEL', KEY.log .. job.id, KEY.cancel .. job.id, KEY.results .. job.id)
    if job.group then enter(KEY.group .. job.group, job, '+inf') end
    if job.patience then redis.call('ZADD', KEY.deadlines, now + job.patience, job.id) end
end

local function release(job)
    if not job.execution then return end
    local execution = job.id .. ':' .. job.execution
    redis.call('ZREM', KEY.leases, job.id)
    redis.call('ZREM', KEY.started .. job.queue, execution)
    redis.call('SREM', KEY.worker .. (job.worker or '') .. ':executions', execution)
    redis.call('DEL', KEY.execution .. execution, KEY.executions .. job.id)
    set(job, {execution = false, claimed = false, role = false})
end

local function file_away(job)
    local expiry = job.ended + job.ttl
    enter(KEY[job.final] .. job.queue, job, expiry / 1000)
    if job.group then enter(KEY.group .. job.group, job, expiry / 1000) end
    for _, prefix in ipairs({KEY.job, KEY.log, KEY.results}) do
        redis.call('PEXPIREAT', prefix .. job.id, expiry)
    end
end

-- Follows the end event. `status` is RQ's name, which is also that of its registry.
local function close(job, status, outcome)
    release(job)
    set_status(job, status, 'ended_at')
    set(job, {ended = now, final = status})
    redis.call('ZREM', KEY.deadlines, job.id)
    redis.call('DEL', KEY.cancel .. job.id)
    if outcome and #outcome > 0 then redis.call('XADD', KEY.results .. job.id, '*', unpack(outcome)) end
    file_away(job)
    announce(CHANNEL.ended .. job.id, '')
end

-- End a job without its worker's help. `ending` holds the end event's finish_reason or error.
local function end_here(job, ending, outcome)
    local usage = {prompt_tokens = 0, completion_tokens = 0}
    for _, entry in ipairs(redis.call('LRANGE', KEY.log .. job.id, 0, -1)) do
        pcall(function()  -- A damaged entry must not make the job impossible to end.
            local event = cjson.decode(entry)
            usage.prompt_tokens = event.prompt_tokens or usage.prompt_tokens
            usage.completion_tokens = usage.completion_tokens + #(event.token_ids or {})
        end)
    end
    append(job, cjson.encode({
        type = 'end', seq = last_seq(job) + 1, elapsed = (now - (job.submitted or now)) / 1000,
        usage = usage, finish_reason = ending.finish_reason, error = ending.error,
    }))
    if job.status == 'queued' then dequeue(job) end
    close(job, ending.error and 'failed' or 'canceled', outcome)
end

local function is_on_queue(job)
    local key = KEY.queue .. job.queue
    return redis.call('LINDEX', key, 0) == job.id or redis.call('LPOS', key, job.id, 'RANK', -1)
end

-- RQ's own code writes a job's status and knows nothing of our fields. Make the two agree again.
local function reconcile(job)
    local status = job.ended and job.final or job.execution and job.status == 'queued' and 'started'
    if job.status == 'queued' and not job.submitted then  -- New, though RQ's delete may have left a log under its id.
        redis.call('DEL', KEY.log .. job.id, KEY.results .. job.id)
        set(job, {submitted = now})
    elseif job.status == 'queued' and (job.ended or job.execution) and is_on_queue(job) then  -- Queued again.
        release(job)
        open(job)
    elseif status and job.status ~= status then  -- Saved from a stale copy, or cancelled after it had ended.
        job.status = status
        redis.call('HSET', job.key, 'status', status)
        leave_registries(job)
        if job.ended then file_away(job) end
    end
end

-- Load a job and apply whatever has come due, so that it holds even when no worker is there to notice.
local function settle(id)
    local job = load(id)
    if not job then return nil end
    reconcile(job)
    if job.ended then
        redis.call('DEL', KEY.cancel .. id)  -- A plain SET that came too late.
    elseif has_live_owner(job) then
        return job
    elseif job.status == 'canceled' or cancel_requested(job) then
        end_here(job, {finish_reason = 'cancelled'})
    elseif job.status == 'failed' or job.status == 'finished' or job.status == 'stopped' then
        end_here(job, {error = {code = 'internal_error', message = 'Something other than genq ended the job.'}})
    elseif job.patience and tonumber(redis.call('ZSCORE', KEY.deadlines, id) or now + 1) <= now then
        end_here(job, {finish_reason = 'timeout'})
    end
    return job
end

local function settle_overdue()
    for _, id in ipairs(redis.call('ZRANGEBYSCORE', KEY.deadlines, '-inf', now, 'LIMIT', 0, 200)) do
        if scanned >= MOST_SCANNED then break end
        settle(id)
        redis.call('ZREM', KEY.deadlines, id)
    end
end

-- Put a claimed job back at the front of its queue. It ran until `stopped`.
local function put_back(job, stopped)
    set(job, {ran = number(job.ran) + math.max(0, stopped - (job.claimed or stopped))})
    release(job)
    enqueue(job, 'LPUSH')
end

-- Put a job back at the cost of an attempt, or end it if `call.crash` allows no more.
local function crashed(job, stopped)
    set(job, {crashes = number(job.crashes) + 1})
    -- A job that was paused for another's trial cannot have been the cause.
    if job.role ~= 'paused' then set(job, {suspicion = number(job.suspicion) + 1}) end
    if number(job.suspicion) < call.crash.attempts then
        put_back(job, stopped)
    else
        end_here(job, {error = call.crash.error}, call.crash.outcome)
    end
end

-- The keys of the live workers in one of RQ's sets. A worker's hash expires unless it keeps writing it.
local function live_workers(set_key)
    local live = {}
    for _, key in ipairs(redis.call('SMEMBERS', set_key)) do
        if redis.call('HEXISTS', key, 'genq_info') == 1 then
            live[#live + 1] = key
        elseif redis.call('EXISTS', key) == 0 then
            redis.call('SREM', set_key, key)
        end
    end
    return live
end
