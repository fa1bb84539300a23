-- RQ's `depends_on`: a deferred job is queued once the jobs that it depends on have ended.
-- Uses: queue

local function dependencies_are_met(id, allows_failures)
    for _, dependency in ipairs(command('SMEMBERS', KEY.job .. ':' .. id .. ':dependencies')) do
        local status = command('HGET', KEY.job .. dependency, 'status')
        if status and status ~= 'finished' and not (allows_failures and status == 'failed') then return false end
    end
    return true
end

-- Queue the jobs that named this one in RQ's `depends_on`. They may be on any queue, ours or not.
local function enqueue_dependents(job)
    local dependents = job.key .. ':dependents'
    for _, id in ipairs(command('SMEMBERS', dependents)) do
        local key = KEY.job .. id
        local status, queue, allows_failures, goes_first =
            unpack(command('HMGET', key, 'status', 'origin', 'allow_dependency_failures', 'enqueue_at_front'))
        if status == 'deferred' and queue and dependencies_are_met(id, allows_failures == '1') then
            command('ZREM', KEY.deferred .. queue, id)
            command('SREM', dependents, id)
            enqueue({id = id, key = key, queue = queue}, goes_first == '1' and at_front or at_back)
        end
    end
    if job.final == 'finished' then command('DEL', dependents) end
end
