-- Work that falls due with time, or that RQ's tools leave behind. Each function does a bounded amount of it.
-- Uses: settle

local function settle_overdue()
    for _, id in ipairs(command('ZRANGEBYSCORE', KEY.deadlines, '-inf', now, 'LIMIT', 0, 200)) do
        if scanned >= MOST_SCANNED then break end
        settle(id)
        command('ZREM', KEY.deadlines, id)
    end
end

local function enqueue_scheduled(queue)
    local registry = KEY.scheduled .. queue
    for _, id in ipairs(command('ZRANGEBYSCORE', registry, '-inf', now / 1000, 'LIMIT', 0, 200)) do
        local job = settle(id)
        if not job or job.status ~= 'scheduled' then command('ZREM', registry, id) end
    end
end

-- RQ's own cancel enters a job in the registry under the time that it did so, and gives the job no lifetime.
local function settle_cancelled(queue)
    local registry = KEY.canceled .. queue
    for _, id in ipairs(command('ZRANGEBYSCORE', registry, '-inf', now / 1000, 'LIMIT', 0, 500)) do
        command('ZREM', registry, id)
        settle(id)
    end
end

-- RQ's requeue puts a job at one end of the queue. Done with a stale handle, it leaves the ended job's lifetime.
local function settle_requeued(queue)
    for _, range in ipairs({{0, FRONT - 1}, {-FRONT, -1}}) do
        for _, id in ipairs(command('LRANGE', KEY.queue .. queue, range[1], range[2])) do
            if redis.pcall('HEXISTS', KEY.job .. id, 'genq_ended') == 1 then settle(id) end
        end
    end
end

local function drop_deleted_members(group_key)
    for _, id in ipairs(command('ZRANGEBYSCORE', group_key, '+inf', '+inf', 'LIMIT', 0, 20)) do
        if command('EXISTS', KEY.job .. id) == 1 then break end
        command('ZREM', group_key, id)
    end
    tidy(group_key)
end

-- RQ's own delete knows nothing of our keys. Those with no lifetime are checked a sample at a time.
local function drop_orphans()
    for _, key in ipairs(command('SRANDMEMBER', KEY.unexpiring, 100)) do
        if starts_with(key, KEY.group) then
            drop_deleted_members(key)
        elseif starts_with(key, KEY.log) then
            settle(key:sub(#KEY.log + 1))
        end
        if command('PTTL', key) ~= -1 then command('SREM', KEY.unexpiring, key) end
    end
end

local function keep_up(queues)
    for _, queue in ipairs(queues) do
        enqueue_scheduled(queue)
        settle_cancelled(queue)
        settle_requeued(queue)
    end
    settle_overdue()
    drop_orphans()
end
