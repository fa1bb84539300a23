-- Take jobs from the first of `call.offers` whose queue has any. An offer is a queue and the room for it.
-- Returns {1 if a job was left for another worker for now, {claim, ...}}.

local LOOK_AHEAD = 64
local COURTESY = 100  -- How long a new job is left for a less busy worker.

if redis.call('EXISTS', KEY.suspended) == 1 then return {0, {}} end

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

local function take(job)
    local execution = job.id .. ':' .. call.execution
    redis.call('LREM', KEY.queue .. job.queue, 1, job.id)
    redis.call('ZREM', KEY.deadlines, job.id)
    redis.call('PERSIST', job.key)
    set_status(job, 'started', 'started_at')
    set(job, {execution = call.execution, claimed = now, submitted = job.submitted or now})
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
        now - job.submitted, number(job.ran), job.fingerprint or '', redis.call('LRANGE', KEY.log .. job.id, 0, -1),
    }
end

local claims = {}
for _, offer in ipairs(call.offers) do
    local ids = redis.call('LRANGE', KEY.queue .. offer.queue, 0, LOOK_AHEAD - 1)
    local share, fingerprints
    if #ids > 0 then share, fingerprints = survey(offer.queue) end
    for _, id in ipairs(ids) do
        if #claims >= offer.jobs or offer.prefill_tokens <= 0 then return {0, claims} end
        local job = settle(id)
        if not job or job.status ~= 'queued' or job.queue ~= offer.queue then
            redis.call('LREM', KEY.queue .. offer.queue, 1, id)
        elseif number(job.format) <= FORMAT
            and (job.fingerprint == call.fingerprint or not fingerprints[job.fingerprint]) then
            local size = number(job.size)
            -- A prompt that looks too long for us is taken at once, so that it fails and holds up nobody.
            local fits = size <= offer.cache_tokens or size >= call.longest or running + #claims == 0
            if not fits then return {0, claims} end
            if #claims >= share and now - number(job.queued) < COURTESY then return {1, claims} end
            claims[#claims + 1] = take(job)
            offer.cache_tokens = offer.cache_tokens - size
            offer.prefill_tokens = offer.prefill_tokens - size
        end
    end
    if #claims > 0 then break end
end
return {0, claims}
