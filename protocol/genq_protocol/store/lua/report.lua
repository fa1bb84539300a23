-- One round trip for all of a worker's jobs: check ownership, log and publish events, read the cancel key.
-- A report is {id, execution, its role, the seq of its first event, its events, how it ends or '', RQ's outcome}.
-- Repeating a call is harmless. Returns 'ok', 'cancel', 'done', 'lost' or 'full' for each report.

local function deliver(id, execution, role, first_seq, events, ending, outcome)
    local job = load(id)
    if job and job.execution == execution and job.status ~= 'started' then job = settle(id) end  -- RQ's doing.
    if not job or job.execution ~= execution or job.status ~= 'started' then return 'lost' end
    if call.renew > 0 then redis.call('ZADD', KEY.leases, now + call.renew, id) end
    local cancelled = cancel_requested(job)
    -- Whoever cancelled was told that it worked, so no other ending may win the race.
    if cancelled and ending ~= '' and ending ~= 'cancelled' then return 'cancel' end

    -- The worker keeps its jobs and waits. A job on its way out is let through, since that is how memory comes free.
    if is_full and not cancelled and ending == '' then return 'full' end

    if #events > 0 then
        local logged = last_seq(job)
        if first_seq > logged + 1 then  -- Redis has lost writes. The job resumes from what is left.
            put_back(job, now)
            return 'lost'
        end
        for index = logged + 2 - first_seq, #events do append(job, events[index]) end
        if job.fingerprint ~= call.fingerprint then set(job, {fingerprint = call.fingerprint}) end
    end

    if (job.role or '') ~= role then
        if job.role == 'trial' then set(job, {suspicion = false}) end
        set(job, {role = role ~= '' and role})
    end

    if call.affinity and job.affinity and ending ~= '' and ending ~= 'handed back' and ending ~= 'failed' then
        note_served(job)
    end

    if ending == 'handed back' and call.crash then
        crashed(job, now)
    elseif ending == 'handed back' then
        put_back(job, now)
    elseif ending == 'cancelled' or ending == 'timeout' then
        close(job, 'canceled')
    elseif ending ~= '' then
        close(job, ending == 'failed' and 'failed' or 'finished', outcome)
    else
        return cancelled and 'cancel' or 'ok'
    end
    return 'done'
end

local verdicts = {}
for index, report in ipairs(call.reports) do verdicts[index] = deliver(unpack(report)) end
return verdicts
