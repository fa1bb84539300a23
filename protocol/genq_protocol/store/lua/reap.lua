-- Put back the jobs whose lease has run out, and end those that have queued too long. Returns the former.

settle_overdue()
local lapsed = redis.call('ZREVRANGEBYSCORE', KEY.leases, now, '-inf', 'WITHSCORES', 'LIMIT', 0, 500)
local reaped = {}
for index = 1, #lapsed, 2 do
    local id = lapsed[index]
    local job = settle(id)
    redis.call('ZREM', KEY.leases, id)
    if not job then  -- RQ's own delete knows nothing of our keys.
        redis.call('DEL', KEY.log .. id, KEY.cancel .. id)
    elseif job.status == 'started' then
        reaped[#reaped + 1] = id
        set(job, {crashes = number(job.crashes) + 1})
        if job.crashes < call.attempts then
            put_back(job, lapsed[index + 1] - call.lease)
        else
            end_here(job, {error = call.error}, call.outcome)
        end
    end
end
return reaped
