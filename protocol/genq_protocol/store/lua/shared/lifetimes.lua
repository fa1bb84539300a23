-- How long a job's keys last, and the sorted sets that list jobs by when they expire.
-- Uses: call

-- A set of jobs is scored by when each member expires. Drop the expired members, and have the set expire with its last.
local function tidy(key)
    if not starts_with(key, KEY.canceled) then  -- `settle_cancelled` must see cancelled jobs before they go.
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

-- Enter an ended job in its registry and its group, and set its keys to expire.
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

-- Remove our keys for a job that is gone. RQ's own delete knows nothing of them.
local function clear_remains(id)
    command('DEL', KEY.log .. id, KEY.cancel .. id)
    command('SREM', KEY.unexpiring, KEY.log .. id)
    command('ZREM', KEY.leases, id)
end
