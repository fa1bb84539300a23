-- Register a worker with RQ for `call.lifetime` more, or with a lifetime of 0 take it off the books.

local key = KEY.worker .. call.worker
local membership = call.lifetime > 0 and 'SADD' or 'SREM'
for name, value in pairs(call.fields) do redis.call('HSET', key, name, value) end
redis.call('HSET', key, 'last_heartbeat', call.stamp)
redis.call('PEXPIRE', key, call.lifetime)
redis.call(membership, KEY.workers, key)
for _, queue in ipairs(call.queues) do
    redis.call(membership, KEY.workers_of .. queue, key)
    redis.call('SADD', KEY.queues, KEY.queue .. queue)
end
