-- Register a worker with RQ, and renew its leases, for `call.lifetime` milliseconds. A lifetime of 0 unregisters it.
-- Returns {the time, 1 if Redis is full}.
-- Uses: settle

-- A fleet that is scaled to zero has no worker to say that its model exists, so queues are kept for this many seconds.
local REMEMBERED = 90 * 24 * 60 * 60

local key = KEY.worker .. call.worker
local membership = call.lifetime > 0 and 'SADD' or 'SREM'
for name, value in pairs(call.fields) do command('HSET', key, name, value) end
command('HSET', key, 'last_heartbeat', call.stamp)
command('PEXPIRE', key, call.lifetime)
command(membership, KEY.workers, key)
for _, queue in ipairs(call.queues) do
    command(membership, KEY.workers_of .. queue, key)
    command('SADD', KEY.queues, KEY.queue .. queue)
    command('ZADD', KEY.served, now / 1000 + REMEMBERED, queue)
end
tidy(KEY.served)

local held = {}
for _, execution in ipairs(call.holding) do held[execution] = true end
for _, execution in ipairs(command('SMEMBERS', key .. ':executions')) do
    local id, claim = execution:match('^([^:]*):?(.*)$')
    -- The reply to a claim that the worker has not yet counted may still be in flight.
    local is_on_its_way = number(claim:match('%d+$')) > call.claims_made
    if held[execution] or is_on_its_way then
        if call.lifetime > 0 then command('ZADD', KEY.leases, now + call.lifetime, id) end
    else  -- The claim's reply was lost, or Redis has lost the job's ending.
        local job = settle(id)
        if job and job.execution == claim and job.status == 'started' then put_back(job, job.claimed or now) end
        command('SREM', key .. ':executions', execution)
    end
end
return {now, is_full and 1 or 0}
