-- The live workers, and which of them a job is too long for.
-- Uses: call

-- The keys of the live workers in one of RQ's sets. A worker's hash expires unless it keeps writing it.
local function live_workers(set_key)
    local live = {}
    for _, key in ipairs(command('SMEMBERS', set_key)) do
        if command('HEXISTS', key, 'genq_info') == 1 then
            live[#live + 1] = key
        elseif command('EXISTS', key) == 0 then
            command('SREM', set_key, key)
        end
    end
    return live
end

local surveys = {}

-- What the live workers of a queue say of themselves. One that is draining has no slots.
local function workers_of(queue)
    if surveys[queue] then return surveys[queue] end
    local workers = {}
    for index, key in ipairs(live_workers(KEY.workers_of .. queue)) do
        local fields = command('HMGET', key, 'genq_slots', 'genq_fingerprint', 'genq_context', 'genq_cache')
        workers[index] = {
            key = key, slots = number(fields[1]), fingerprint = fields[2],
            context = number(fields[3]), cache = number(fields[4]),
        }
    end
    surveys[queue] = workers
    return workers
end

-- After an outage or a jump of Redis's clock, workers that are alive may not have registered again yet.
local function fleet_is_unknown()
    return call.recovering or command('EXISTS', KEY.worker .. call.worker) == 0
end

-- How many tokens too small a worker is for a job. `size` and `needs` each have a context and a cache.
local function shortfall(size, needs)
    return math.max(needs.context - size.context, needs.cache - size.cache)
end

-- Whether a job that is too long for the caller should be left for another worker. A job that is too long for them
-- all goes to the largest, so its outcome does not depend on which worker saw it first.
local function has_larger_worker(job, needs)
    local ours = shortfall(call.size, needs)
    if ours <= 0 then return false end
    for _, worker in ipairs(workers_of(job.queue)) do
        local may_continue = not job.fingerprint or worker.fingerprint == call.fingerprint
        if may_continue and shortfall(worker, needs) < ours then return true end
    end
    return fleet_is_unknown()
end
