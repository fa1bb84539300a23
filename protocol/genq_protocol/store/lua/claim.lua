-- Take jobs from the first of `call.offers` whose queue has any. An offer is a queue and the room for it.
-- Returns {1 if a job was left for another worker for now, {claim, ...}}.

local LOOK_AHEAD = 2000  -- Entries that one call will pass over or clear away.
local COURTESY = 100  -- How long a new job is left for a less busy worker.
local AFFINITY_WAIT = 40  -- And for the worker that has its prefix cached.

if is_full or redis.call('EXISTS', KEY.suspended) == 1 then return {0, {}} end

local running = redis.call('SCARD', KEY.worker .. call.worker .. ':executions')

-- How many more jobs would bring this worker level with the others, and which weights they have.
local function survey(queue)
    local jobs, slots, fingerprints = redis.call('LLEN', KEY.queue .. queue), 0, {}
    for _, key in ipairs(live_workers(KEY.workers_of .. queue)) do
        local fields = redis.call('HMGET', key, 'genq_slots', 'genq_fingerprint')
        if number(fields[1]) > 0 then
            jobs = jobs + redis.call('SCARD', key .. ':executions')
            slots = slots + fields[1]
            fingerprints[fields[2]] = true
        end
    end
    return math.ceil(jobs * call.slots / math.max(slots, call.slots)) - running, fingerprints
end

local function take(job, is_suspect)
    local execution = job.id .. ':' .. call.execution
    redis.call('LREM', KEY.queue .. job.queue, 1, job.id)
    redis.call('ZREM', KEY.deadlines, job.id)
    redis.call('PERSIST', job.key)
    forget_served(job)
    set_status(job, 'started', 'started_at')
    set(job, {execution = call.execution, claimed = now, role = is_suspect and 'paused'})
    redis.call('HSET', job.key, 'worker_name', call.worker)
    redis.call('ZADD', KEY.leases, now + call.lease, job.id)
    -- RQ fails a started job whose score has passed. Ours are put back when their lease does instead.
    redis.call('ZADD', KEY.started .. job.queue, '+inf', execution)
    redis.call('ZADD', KEY.executions .. job.id, '+inf', call.execution)
    redis.call('SADD', KEY.worker .. call.worker .. ':executions', execution)
    redis.call('HSET', KEY.execution .. execution, 'id', call.execution, 'job_id', job.id,
        'worker_name', call.worker, 'created_at', now / 1000, 'last_heartbeat', now / 1000)
    return {
        job.id, job.queue, redis.call('HGET', job.key, 'data') or '', number(job.base), number(job.crashes),
        now - job.submitted, number(job.ran), job.fingerprint or '', is_suspect and 1 or 0, number(job.images),
        redis.call('LRANGE', KEY.log .. job.id, 0, -1),
    }
end

-- After an outage, workers with the weights that began a job may not have registered again yet.
local function belongs_elsewhere(job, fingerprints)
    return job.fingerprint and job.fingerprint ~= call.fingerprint and (call.recovering or fingerprints[job.fingerprint])
end

local function has_room(worker)
    local key = KEY.worker .. worker
    return redis.call('SCARD', key .. ':executions') < number(redis.call('HGET', key, 'genq_slots'))
end

local function awaits_its_cache(job)
    local worker = now - number(job.queued) < AFFINITY_WAIT and served_by(job)
    return worker and worker ~= call.worker and has_room(worker)
end

local claims, left_for_others = {}, false

-- Returns whether the queue has nothing more for us, so that a less urgent one may be tried.
local function fill(offer)
    local key, passed_over, has_its_share = KEY.queue .. offer.queue, 0, false
    if redis.call('EXISTS', key) == 0 then return true end
    local share, fingerprints = survey(offer.queue)
    for _ = 1, LOOK_AHEAD do
        if #claims >= offer.jobs or offer.prefill_tokens <= 0 then return false end
        local id = redis.call('LINDEX', key, passed_over)
        if not id then break end
        local job = settle(id)
        if not job or job.status ~= 'queued' or job.queue ~= offer.queue then
            redis.call('LREM', key, 1, id)
        elseif number(job.format) > FORMAT or belongs_elsewhere(job, fingerprints) then
            passed_over = passed_over + 1
        elseif job.images and offer.with_images <= 0 then  -- It would only wait here, and the jobs behind need not.
            passed_over = passed_over + 1
        elseif passed_over < FRONT and awaits_its_cache(job) then
            passed_over, left_for_others = passed_over + 1, true
        elseif #claims >= share and now - number(job.queued) < COURTESY and served_by(job) ~= call.worker then
            passed_over, left_for_others, has_its_share = passed_over + 1, true, true
            if passed_over >= FRONT then break end
        else
            local size = number(job.size)
            -- A prompt that looks too long for us is taken at once, so that it fails and holds up nobody.
            if size > offer.cache_tokens and size < call.longest and running + #claims > 0 then return false end
            if number(job.suspicion) >= call.suspect_at then  -- It comes by itself, to be run alone.
                if #claims == 0 and call.can_try then claims[1] = take(job, true) end
                return false
            end
            claims[#claims + 1] = take(job)
            offer.with_images = offer.with_images - (job.images and 1 or 0)
            offer.cache_tokens = offer.cache_tokens - size
            offer.prefill_tokens = offer.prefill_tokens - size
        end
    end
    return not has_its_share
end

for _, offer in ipairs(call.offers) do
    if not fill(offer) or #claims > 0 then break end
end
return {left_for_others and 1 or 0, claims}
