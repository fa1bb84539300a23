-- `settle` loads a job and applies whatever has come due: a change made by RQ's own tools, a schedule, a cancel or a
-- queue timeout. Scripts load jobs through it, so these take effect even when no worker is running.
-- Uses: transitions

-- RQ's own code writes a job's status and knows nothing of our fields. Make the two agree again.
local function reconcile(job)
    local is_claimed = job.execution and job.status == 'queued'
    local status = job.ended and job.final or is_claimed and 'started'  -- The status that our fields imply, if any.
    if job.status == 'queued' and not job.submitted then  -- New, though RQ's delete may have left a log under its id.
        command('DEL', KEY.log .. job.id, KEY.results .. job.id)
        set(job, {submitted = now})
    elseif job.status == 'queued' and (job.ended or job.execution) and is_on_queue(job) then  -- Queued again.
        release(job)
        open(job)
    elseif job.ended and job.status == 'scheduled' and command('ZSCORE', KEY.scheduled .. job.queue, job.id) then
        open(job)  -- Scheduled to run again.
    elseif status and job.status ~= status then  -- Saved from a stale copy, or cancelled after it had ended.
        job.status = status
        command('HSET', job.key, 'status', status)
        leave_registries(job)
        if job.ended then file_away(job) end
    end
end

-- RQ's own scheduler holds a lock while it runs. Its jobs are left to it, or they could be queued twice.
local function is_due(job)
    local due = job.status == 'scheduled' and command('ZSCORE', KEY.scheduled .. job.queue, job.id)
    return due and number(due) <= now / 1000 and command('EXISTS', KEY.scheduler_lock .. job.queue) == 0
end

local function settle(id)
    local job = load(id)
    if not job then return clear_remains(id) end
    if is_due(job) then
        command('ZREM', KEY.scheduled .. job.queue, id)
        enqueue(job, command('HGET', job.key, 'enqueue_at_front') == '1' and at_front or at_back)
    end
    reconcile(job)
    if job.ended then
        command('DEL', KEY.cancel .. id)  -- Someone set the cancel key after the job had ended.
    elseif has_live_owner(job) then
        return job
    elseif job.status == 'canceled' or cancel_requested(job) then
        end_here(job, {finish_reason = 'cancelled'})
    elseif job.status == 'failed' or job.status == 'finished' or job.status == 'stopped' then
        end_here(job, {error = {code = 'internal_error', message = 'Something other than genq ended the job.'}})
    elseif job.patience and tonumber(command('ZSCORE', KEY.deadlines, id) or now + 1) <= now then
        end_here(job, {finish_reason = 'timeout'})
    end
    return job
end
