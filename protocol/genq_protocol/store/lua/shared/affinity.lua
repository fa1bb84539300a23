-- Which worker last finished a job with each affinity key. The table has a fixed number of places, and is only a hint.
-- Many jobs may begin alike without being one conversation. So an entry applies only to a prompt that is longer than
-- the finished job's, as a chat's next turn is, and it is removed when the next job with that key is claimed.
-- Uses: call

local AFFINITY_TTL = 600000

local function place_of(job) return job.affinity:sub(1, 4) end

local function note_served(job)
    command('HSET', KEY.affinity, place_of(job), job.affinity .. ' ' .. number(job.size) .. ' ' .. job.worker)
    command('PEXPIRE', KEY.affinity, AFFINITY_TTL)
end

local function last_served(job)
    local entry = job.affinity and command('HGET', KEY.affinity, place_of(job)) or ''
    local key, size, worker = entry:match('^(%S+) (%S+) (.+)$')
    if key == job.affinity then return worker, tonumber(size) end
end

local function served_by(job)
    local worker, size = last_served(job)
    return worker and number(job.size) > size and worker
end

local function forget_served(job)
    if last_served(job) then command('HDEL', KEY.affinity, place_of(job)) end
end
