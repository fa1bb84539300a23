-- A job's record and its transitions.

-- Our fields live in RQ's job hash, with "genq_" before these names.
local WORDS = {
    'digest', 'group', 'fingerprint',
    'affinity',   -- the same for every turn of a conversation
    'final',      -- the status that it ended with
    'execution',  -- names the current claim: only its holder may write to the log
    'role',       -- 'trial' while it runs alone as a suspect, 'next' just before, and 'paused' while another job does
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
    'suspicion',  -- crashes that it may have caused, since it last came through a trial
    'missed_trials',  -- crashes while it was waiting for its trial to begin
    'ran',        -- running time under earlier claims
    'needs_context', 'needs_cache',  -- the size of worker that it takes, once it has proved too long for one
    'waits_until',  -- it waits until then for a larger worker, even if none is live
}
local STORED = {'status', 'origin', 'worker_name', 'result_ttl', 'failure_ttl'}
local RQ_FIELDS = #STORED
for _, name in ipairs(WORDS) do STORED[#STORED + 1] = 'genq_' .. name end
for _, name in ipairs(NUMBERS) do STORED[#STORED + 1] = 'genq_' .. name end

local ENDED = {finished = true, failed = true, canceled = true}

local function starts_with(text, prefix) return text:sub(1, #prefix) == prefix end

-- nil for an unknown id, a key that is no hash, and an RQ job on a queue that is not ours.
local function load(id)
    if not id:find('^[%w_-]+$') then return nil end
    local values = redis.pcall('HMGET', KEY.job .. id, unpack(STORED))
    if not values[2] or not starts_with(values[2], QUEUE_PREFIX) then return nil end
    local job = {
        id = id, key = KEY.job .. id, status = values[1] or 'queued', queue = values[2], worker = values[3],
        result_ttl = integer(values[4]), failure_ttl = integer(values[5]),
    }
    for index, name in ipairs(WORDS) do job[name] = values[RQ_FIELDS + index] end
    for index, name in ipairs(NUMBERS) do job[name] = integer(values[RQ_FIELDS + #WORDS + index]) end
    job.ended = ENDED[job.final] and (job.ended or now) or false
    return job
end

-- A value of false removes the field.
local function set(job, fields)
    for name, value in pairs(fields) do
        job[name] = value
        if value then
            command('HSET', job.key, 'genq_' .. name, value)
        else
            command('HDEL', job.key, 'genq_' .. name)
        end
    end
end

local function set_status(job, status, stamp_field)
    job.status = status
    command('HSET', job.key, 'status', status, stamp_field, call.stamp)
end

local function last_seq(job) return number(job.base) + command('LLEN', KEY.log .. job.id) end

local function append(job, event)
    command('RPUSH', KEY.log .. job.id, event)
    announce(CHANNEL.events .. job.id, event)
end

local function cancel_requested(job) return command('EXISTS', KEY.cancel .. job.id) == 1 end

local function has_live_owner(job)
    return job.status == 'started' and number(command('ZSCORE', KEY.leases, job.id)) > now
end

-- Sets of jobs are scored by when each member expires, and last as long as their last member.
local function tidy(key)
    if not starts_with(key, KEY.canceled) then  -- `settle_cancelled` must see those before they go.
        command('ZREMRANGEBYSCORE', key, '-inf', now / 1000)
    end
    local last = command('ZRANGE', key, -1, -1, 'WITHSCORES')[2]
    if last == 'inf' then
        command('PERSIST', key)
    elseif last then
        command('PEXPIREAT', key, math.ceil(last * 1000))
    end
    if starts_with(key, KEY.group) then command(last == 'inf' and 'SADD' or 'SREM', KEY.unexpiring, key) end
end

local function enter(key, job, expiry)
    command('ZADD', key, expiry, job.id)
    tidy(key)
end

local function leave_registries(job)
    for _, registry in ipairs({KEY.finished, KEY.failed, KEY.canceled}) do
        command('ZREM', registry .. job.queue, job.id)
    end
end

-- Every claim looks at so many entries at the front of a queue, so a job that lands among them is announced.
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

-- Taking an id out of a queue scans the queue. Once a script has scanned its fill, ids are left where they are, for
-- sweep.lua or the next claim to drop.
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

-- Start a new run with an empty log, whose seq goes on from the old one.
local function open(job)
    set(job, {base = last_seq(job), submitted = now})
    if job.ended then
        set(job, {
            ended = false, final = false, fingerprint = false, crashes = false, suspicion = false, ran = false,
            missed_trials = false, needs_context = false, needs_cache = false, waits_until = false,
        })
        command('HDEL', job.key, 'started_at', 'ended_at', 'worker_name')
        command('PERSIST', job.key)
        leave_registries(job)
    end
    command('DEL', KEY.log .. job.id, KEY.cancel .. job.id, KEY.results .. job.id)
    if job.group then enter(KEY.group .. job.group, job, '+inf') end
    start_queue_timeout(job)
end

local function release(job)
    if not job.execution then return end
    local execution = job.id .. ':' .. job.execution
    command('ZREM', KEY.leases, job.id)
    command('ZREM', KEY.started .. job.queue, execution)
    command('SREM', KEY.worker .. (job.worker or '') .. ':executions', execution)
    command('DEL', KEY.execution .. execution, KEY.executions .. job.id, KEY.upload .. execution)
    set(job, {execution = false, claimed = false, role = false})
end

local SHORTEST_TTL = 1000  -- RQ's lifetime of 0 means "at once". A reader that is waiting needs a moment.

-- How long an ended job's records last, or nil for ever. A job from a plain RQ queue has RQ's fields, in seconds.
local function lifetime(job)
    if job.ttl and job.ttl > 0 then return job.ttl end
    local seconds = job.result_ttl
    if job.final == 'failed' and job.failure_ttl then
        seconds = job.failure_ttl
    elseif job.final == 'failed' and seconds == 0 then  -- Whoever wants no result may still want to see an error.
        seconds = nil
    end
    if not seconds then return DEFAULT_TTL end
    if seconds >= 0 then return math.min(math.max(seconds * 1000, SHORTEST_TTL), LARGEST_NUMBER) end
end

-- RQ's requeue gives a job the lifetime in its `ttl` field. With none there, it would keep that of the ended job.
local REQUEUED_TTL = 10 * 365 * 24 * 60 * 60

local function file_away(job)
    local lasts = lifetime(job)
    local score = lasts and (job.ended + lasts) / 1000 or '+inf'
    if job.final ~= 'finished' then command('HSETNX', job.key, 'ttl', REQUEUED_TTL) end
    enter(KEY[job.final] .. job.queue, job, score)
    if job.group then enter(KEY.group .. job.group, job, score) end
    command(lasts and 'SREM' or 'SADD', KEY.unexpiring, KEY.log .. job.id)
    if not lasts then return end
    for _, prefix in ipairs({KEY.job, KEY.log, KEY.results}) do
        command('PEXPIREAT', prefix .. job.id, job.ended + lasts)
    end
end

local function dependencies_are_met(id, allows_failures)
    for _, dependency in ipairs(command('SMEMBERS', KEY.job .. ':' .. id .. ':dependencies')) do
        local status = command('HGET', KEY.job .. dependency, 'status')
        if status and status ~= 'finished' and not (allows_failures and status == 'failed') then return false end
    end
    return true
end

-- Queue the jobs that named this one in RQ's `depends_on`. They may be on any queue, ours or not.
local function enqueue_dependents(job)
    local dependents = job.key .. ':dependents'
    for _, id in ipairs(command('SMEMBERS', dependents)) do
        local key = KEY.job .. id
        local status, queue, allows_failures, goes_first =
            unpack(command('HMGET', key, 'status', 'origin', 'allow_dependency_failures', 'enqueue_at_front'))
        if status == 'deferred' and queue and dependencies_are_met(id, allows_failures == '1') then
            command('ZREM', KEY.deferred .. queue, id)
            command('SREM', dependents, id)
            enqueue({id = id, key = key, queue = queue}, goes_first == '1' and at_front or at_back)
        end
    end
    if job.final == 'finished' then command('DEL', dependents) end
end

-- Follows the end event. `status` is RQ's name, which is also that of its registry.
local function close(job, status, outcome)
    release(job)
    set_status(job, status, 'ended_at')
    set(job, {ended = now, final = status})
    command('ZREM', KEY.deadlines, job.id)
    command('DEL', KEY.cancel .. job.id)
    if outcome and #outcome > 0 then command('XADD', KEY.results .. job.id, '*', unpack(outcome)) end
    enqueue_dependents(job)
    file_away(job)
    announce(CHANNEL.ended .. job.id, '')
end

-- A log can be tens of megabytes of log-probabilities, so it is searched and not decoded. Quotes within a JSON string
-- are escaped, so no text can look like one of these fields.
local function usage_in_log(job)
    local usage = {prompt_tokens = 0, completion_tokens = 0}
    for _, entry in ipairs(command('LRANGE', KEY.log .. job.id, 0, -1)) do
        local start = entry:sub(1, 100)
        if start:find('"type":%s*"started"') then
            usage.prompt_tokens = tonumber(entry:match('"prompt_tokens":%s*(%d+)') or usage.prompt_tokens)
        elseif not start:find('"type":%s*"prefill"') then
            local _, tokens = (entry:match('"token_ids":%s*%[(.-)%]') or ''):gsub('%d+', '')
            usage.completion_tokens = usage.completion_tokens + tokens
        end
    end
    return usage
end

-- End a job without its worker's help. `ending` holds the end event's finish_reason or error.
local function end_here(job, ending, outcome)
    append(job, cjson.encode({
        type = 'end', seq = last_seq(job) + 1, elapsed = math.max(0, now - (job.submitted or now)) / 1000,
        usage = usage_in_log(job), finish_reason = ending.finish_reason, error = ending.error,
    }))
    if job.status == 'queued' then dequeue(job) end
    if job.status == 'scheduled' or job.status == 'deferred' then
        command('ZREM', KEY[job.status] .. job.queue, job.id)
    end
    close(job, ending.error and 'failed' or 'canceled', outcome)
end

local function is_on_queue(job)
    local key = KEY.queue .. job.queue
    return command('LINDEX', key, 0) == job.id or command('LPOS', key, job.id, 'RANK', -1)
end

-- RQ's own code writes a job's status and knows nothing of our fields. Make the two agree again.
local function reconcile(job)
    local status = job.ended and job.final or job.execution and job.status == 'queued' and 'started'
    if job.status == 'queued' and not job.submitted then  -- New, though RQ's delete may have left a log under its id.
        command('DEL', KEY.log .. job.id, KEY.results .. job.id)
        set(job, {submitted = now})
    elseif job.status == 'queued' and (job.ended or job.execution) and is_on_queue(job) then  -- Queued again.
        release(job)
        open(job)
    elseif job.ended and job.status == 'scheduled' and command('ZSCORE', KEY.scheduled .. job.queue, job.id) then
        open(job)  -- Scheduled to run again.
    elseif status and job.status ~= status then  -- Saved from a stale copy, or cancelled after it had ended.
        job.status = status
        command('HSET', job.key, 'status', status)
        leave_registries(job)
        if job.ended then file_away(job) end
    end
end

-- RQ's own scheduler holds a lock while it runs. Its jobs are left to it, or they could be queued twice.
local function is_due(job)
    local due = job.status == 'scheduled' and command('ZSCORE', KEY.scheduled .. job.queue, job.id)
    return due and number(due) <= now / 1000 and command('EXISTS', KEY.scheduler_lock .. job.queue) == 0
end

-- RQ's own delete knows nothing of our keys.
local function clear_remains(id)
    command('DEL', KEY.log .. id, KEY.cancel .. id)
    command('SREM', KEY.unexpiring, KEY.log .. id)
    command('ZREM', KEY.leases, id)
end

-- Load a job and apply whatever has come due, so that it holds even when no worker is there to notice.
local function settle(id)
    local job = load(id)
    if not job then return clear_remains(id) end
    if is_due(job) then
        command('ZREM', KEY.scheduled .. job.queue, id)
        enqueue(job, command('HGET', job.key, 'enqueue_at_front') == '1' and at_front or at_back)
    end
    reconcile(job)
    if job.ended then
        command('DEL', KEY.cancel .. id)  -- A plain SET that came too late.
    elseif has_live_owner(job) then
        return job
    elseif job.status == 'canceled' or cancel_requested(job) then
        end_here(job, {finish_reason = 'cancelled'})
    elseif job.status == 'failed' or job.status == 'finished' or job.status == 'stopped' then
        end_here(job, {error = {code = 'internal_error', message = 'Something other than genq ended the job.'}})
    elseif job.patience and tonumber(command('ZSCORE', KEY.deadlines, id) or now + 1) <= now then
        end_here(job, {finish_reason = 'timeout'})
    end
    return job
end

-- Put a claimed job back on its queue, at the front unless `push` says otherwise. It ran until `stopped`.
local function put_back(job, stopped, push)
    set(job, {ran = number(job.ran) + math.max(0, stopped - (job.claimed or stopped))})
    release(job)
    enqueue(job, push or at_front)
    if command('EXISTS', KEY.log .. job.id) == 1 then command('SADD', KEY.unexpiring, KEY.log .. job.id) end
end

-- A job that was paused for another's trial cannot have been the cause. A suspect that is waiting for its trial may
-- have landed on a worker that was already failing, so it is excused once.
local function may_have_caused_death(job)
    if job.role == 'next' then return job.missed_trials > 1 end
    return job.role ~= 'paused'
end

-- Put a job back at the cost of an attempt, or end it if `call.crash` allows no more.
local function crashed(job, stopped)
    set(job, {crashes = number(job.crashes) + 1})
    if job.role == 'next' then set(job, {missed_trials = number(job.missed_trials) + 1}) end
    if may_have_caused_death(job) then set(job, {suspicion = number(job.suspicion) + 1}) end
    if number(job.suspicion) < call.crash.attempts then
        put_back(job, stopped)
    else
        end_here(job, {error = call.crash.error}, call.crash.outcome)
    end
end
