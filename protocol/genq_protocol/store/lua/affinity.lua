-- Which worker last finished a job with each affinity key. The table has a fixed number of places, and is only a hint.
-- Starting a job uses up its entry, so a key that many jobs have at once draws one of them for each that ends.

local AFFINITY_TTL = 600000

local function place_of(job) return job.affinity:sub(1, 4) end

local function note_served(job)
    redis.call('HSET', KEY.affinity, place_of(job), job.affinity .. job.worker)
    redis.call('PEXPIRE', KEY.affinity, AFFINITY_TTL)
end

local function served_by(job)
    local entry = job.affinity and redis.call('HGET', KEY.affinity, place_of(job))
    return entry and entry:sub(1, #job.affinity) == job.affinity and entry:sub(#job.affinity + 1)
end

local function forget_served(job)
    if served_by(job) then redis.call('HDEL', KEY.affinity, place_of(job)) end
end
