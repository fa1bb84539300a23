-- Put back the jobs whose lease ran out before `call.before`, and see to those that ended with no worker to notice.
-- Returns the former.

local lapsed = redis.call('ZREVRANGEBYSCORE', KEY.leases, call.before, '-inf', 'WITHSCORES', 'LIMIT', 0, 500)
local reaped = {}
for index = 1, #lapsed, 2 do
    local id = lapsed[index]
    local job = settle(id)
    redis.call('ZREM', KEY.leases, id)
    if not job then  -- RQ's own delete knows nothing of our keys.
        redis.call('DEL', KEY.log .. id, KEY.cancel .. id)
    elseif job.status == 'started' then
        reaped[#reaped + 1] = id
        crashed(job, lapsed[index + 1] - call.lease)
    end
end

-- RQ's own cancel enters a job here under the time that it did so, and gives it no lifetime.
for _, queue in ipairs(call.queues) do
    local registry = KEY.canceled .. queue
    for _, id in ipairs(redis.call('ZRANGEBYSCORE', registry, '-inf', now / 1000, 'LIMIT', 0, 500)) do
        redis.call('ZREM', registry, id)
        settle(id)
    end
end
settle_overdue()
return reaped
