-- {name, queued, running, how long the first job has waited} for each of our queues.

settle_overdue()
local queues = {}
for _, key in ipairs(redis.call('SMEMBERS', KEY.queues)) do
    local name = key:sub(#KEY.queue + 1)
    if name:sub(1, #QUEUE_PREFIX) == QUEUE_PREFIX then
        local first = load(redis.call('LINDEX', key, 0) or '')
        local waited = first and first.queued and now - first.queued or 0
        queues[#queues + 1] = {name, redis.call('LLEN', key), redis.call('ZCARD', KEY.started .. name), waited}
    end
end
return queues
