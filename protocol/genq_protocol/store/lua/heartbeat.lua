-- Register a worker with RQ for `call.lifetime` more, or with a lifetime of 0 take it off the books.
-- Returns {the time, 1 if Redis is full}.

-- A fleet at zero has no worker to say that its model exists, so its queues are remembered for this many seconds.
local REMEMBERED = 90 * 24 * 60 * 60

local key = KEY.worker .. call.worker
local membership = call.lifetime > 0 and 'SADD' or 'SREM'
for name, value in pairs(call.fields) do redis.call('HSET', key, name, value) end
redis.call('HSET', key, 'last_heartbeat', call.stamp)
redis.call('PEXPIRE', key, call.lifetime)
redis.call(membership, KEY.workers, key)
for _, queue in ipairs(call.queues) do
    redis.call(membership, KEY.workers_of .. queue, key)
    redis.call('SADD', KEY.queues, KEY.queue .. queue)
    redis.call('ZADD', KEY.served, now / 1000 + REMEMBERED, queue)
end
tidy(KEY.served)

-- A claim whose reply was lost, or an ending that Redis has lost, leaves a job here that the worker does not hold.
local held = {}
for _, execution in ipairs(call.holding) do held[execution] = true end
for _, execution in ipairs(redis.call('SMEMBERS', key .. ':executions')) do
    local id, claim = execution:match('^(.-):(.*)$')
    if not held[execution] and number(claim:match('%d+$')) <= call.claims_made then
        local job = settle(id)
        if job and job.execution == claim and job.status == 'started' then put_back(job, job.claimed) end
        redis.call('SREM', key .. ':executions', execution)
    end
end
return {now, is_full and 1 or 0}
