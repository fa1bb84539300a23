-- A job's record: reading and writing its hash and its log.
-- Uses: call

-- Our fields live in RQ's job hash, with "genq_" before these names.
local TEXTS = {
    'digest', 'group', 'fingerprint',
    'affinity',   -- the same for every turn of a conversation
    'final',      -- the status that it ended with
    'execution',  -- names the current claim: only its holder may write to the log
    'role',       -- its part in a quarantine: see quarantine.lua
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
    'suspicion',  -- crashes that it may have caused, since it last passed a quarantine
    'missed_trials',  -- crashes while it was waiting for its quarantine to begin
    'ran',        -- running time under earlier claims
    'needs_context', 'needs_cache',  -- the size of worker that it takes, once it has proved too long for one
    'waits_until',  -- the time until which it waits for a larger worker, even if none is live
}
local STORED = {'status', 'origin', 'worker_name', 'result_ttl', 'failure_ttl'}
local RQ_FIELDS = #STORED
for _, name in ipairs(TEXTS) do STORED[#STORED + 1] = 'genq_' .. name end
for _, name in ipairs(NUMBERS) do STORED[#STORED + 1] = 'genq_' .. name end

local ENDED = {finished = true, failed = true, canceled = true}

-- Returns nil for an unknown id, a key that is no hash, and an RQ job on a queue that is not ours.
local function load(id)
    if not id:find('^[%w_-]+$') then return nil end
    local values = redis.pcall('HMGET', KEY.job .. id, unpack(STORED))
    if not values[2] or not starts_with(values[2], QUEUE_PREFIX) then return nil end
    local job = {
        id = id, key = KEY.job .. id, status = values[1] or 'queued', queue = values[2], worker = values[3],
        result_ttl = integer(values[4]), failure_ttl = integer(values[5]),
    }
    for index, name in ipairs(TEXTS) do job[name] = values[RQ_FIELDS + index] end
    for index, name in ipairs(NUMBERS) do job[name] = integer(values[RQ_FIELDS + #TEXTS + index]) end
    job.ended = ENDED[job.final] and (job.ended or now) or false
    return job
end

-- A value of false removes the field.
local function set(job, fields)
    local written, removed = {}, {}
    for name, value in pairs(fields) do
        job[name] = value
        if value then
            written[#written + 1] = 'genq_' .. name
            written[#written + 1] = value
        else
            removed[#removed + 1] = 'genq_' .. name
        end
    end
    if #written > 0 then command('HSET', job.key, unpack(written)) end
    if #removed > 0 then command('HDEL', job.key, unpack(removed)) end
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
