-- Put back the jobs whose lease expired before `call.before`, and return their ids. Also do the queues' upkeep.
-- Uses: upkeep, quarantine

-- When Redis's clock is set back, a dead worker's hash and leases would last that much longer. Shorten them again.
local function undo_clock_step()
    local function lease_of(worker_key) return integer(command('HGET', worker_key, 'genq_lease')) or call.lease end
    for _, id in ipairs(command('ZREVRANGEBYSCORE', KEY.leases, '+inf', now + call.lease + 1, 'LIMIT', 0, 500)) do
        local job = load(id)
        command('ZADD', KEY.leases, 'LT', now + lease_of(KEY.worker .. (job and job.worker or '')), id)
    end
    for _, key in ipairs(command('SRANDMEMBER', KEY.workers, 32)) do
        local is_ours = command('HEXISTS', key, 'genq_info') == 1
        if is_ours and command('PTTL', key) > lease_of(key) then command('PEXPIRE', key, lease_of(key)) end
    end
end

local lapsed = command('ZREVRANGEBYSCORE', KEY.leases, call.before, '-inf', 'WITHSCORES', 'LIMIT', 0, 500)
local reaped = {}
for index = 1, #lapsed, 2 do
    local id = lapsed[index]
    local job = settle(id)
    command('ZREM', KEY.leases, id)
    if job and job.status == 'started' then
        reaped[#reaped + 1] = id
        crashed(job, number(lapsed[index + 1]) - call.lease)
    end
end
undo_clock_step()
keep_up(call.queues)
return reaped
