-- {name, queued, running, how long the first job has waited} for each of our queues.
-- Uses: upkeep

local names = {}
for _, key in ipairs(command('SMEMBERS', KEY.queues)) do
    local name = key:sub(#KEY.queue + 1)
    if starts_with(name, QUEUE_PREFIX) then
        names[#names + 1] = name
        enqueue_scheduled(name)
    end
end
keep_up({})

-- A job whose lease has run out is waiting for a worker, even if none is left to put it back on its queue.
local abandoned, abandoned_since = {}, {}
local lapsed = command('ZRANGEBYSCORE', KEY.leases, '-inf', now, 'WITHSCORES', 'LIMIT', 0, 5000)
for index = 1, #lapsed, 2 do
    local fields = redis.pcall('HMGET', KEY.job .. lapsed[index], 'origin', 'status')
    if fields[1] and fields[2] == 'started' then
        abandoned[fields[1]] = number(abandoned[fields[1]]) + 1
        abandoned_since[fields[1]] = abandoned_since[fields[1]] or number(lapsed[index + 1])
    end
end

local queues = {}
for index, name in ipairs(names) do
    local first = load(command('LINDEX', KEY.queue .. name, 0) or '')
    local since = math.min(first and first.queued or now, abandoned_since[name] or now, now)
    local queued = command('LLEN', KEY.queue .. name) + number(abandoned[name])
    local running = command('ZCARD', KEY.started .. name) - number(abandoned[name])
    queues[index] = {name, queued, math.max(0, running), now - math.max(0, since)}
end
return queues
