-- One round trip for all of a worker's jobs: check ownership, log and publish events, read the cancel key.
-- A report is {id, execution, its role, the seq of its first event, its events, how it ends or '', what it needs
-- if it is too long for the worker, how many of the arguments from ARGV[2] on are its outcome for RQ}.
-- A job that has finished gives no outcome if it has uploaded it (see upload.lua).
-- Repeating a call is harmless. Returns 'ok', 'cancel', 'done', 'lost', 'full' or 'largest' for each report.
-- Uses: settle, quarantine, fleet, affinity

-- The first id in the queue that was submitted after this job. The job keeps its place by going back in front of it.
local function first_submitted_after(job)
    local created = command('HGET', job.key, 'created_at') or ''  -- It orders the jobs of one millisecond.
    for _, id in ipairs(command('LRANGE', KEY.queue .. job.queue, 0, 500)) do
        local other = redis.pcall('HMGET', KEY.job .. id, 'genq_submitted', 'created_at')
        local lead = number(other[1]) - number(job.submitted)
        if lead > 0 or lead == 0 and (other[2] or '') > created then return id end
    end
end

-- `needs.patience` is how long the job may wait for a larger worker when none is live. Returns whether it was put back.
local function pass_to_larger_worker(job, needs)
    if needs.patience > 0 and not job.waits_until then set(job, {waits_until = now + needs.patience}) end
    if now >= number(job.waits_until) and not has_larger_worker(job, needs) then return false end
    set(job, {
        needs_context = math.max(needs.context, number(job.needs_context)),
        needs_cache = math.max(needs.cache, number(job.needs_cache)),
    })
    local next_id = first_submitted_after(job)
    put_back(job, now, function(key)
        return next_id and command('LINSERT', key, 'BEFORE', next_id, job.id) or command('RPUSH', key, job.id)
    end)
    local has_started = command('EXISTS', KEY.log .. job.id) == 1
    if not has_started then start_queue_timeout(job) end
    return true
end

local HAS_RESULT = {stop = true, length = true, tool_calls = true}

-- Returns whether the upload was there.
local function move_upload_into_place(job)
    local upload, results = KEY.upload .. job.id .. ':' .. job.execution, KEY.results .. job.id
    if command('XLEN', upload) == 0 then return false end
    command('RENAME', upload, results)
    command('PERSIST', results)
    return true
end

-- Most reports only add events to a running job. That takes a few of its fields, and loading them all costs far more.
local function load_for_events(id, execution)
    local key = KEY.job .. id
    local values = redis.pcall('HMGET', key, 'status', 'genq_execution', 'genq_base', 'genq_role', 'genq_fingerprint')
    if values[1] ~= 'started' or values[2] ~= execution then return nil end
    return {
        id = id, key = key, status = 'started', execution = execution,
        base = integer(values[3]), role = values[4], fingerprint = values[5],
    }
end

local function deliver(outcome, id, execution, role, first_seq, events, ending, needs)
    local job = ending == '' and load_for_events(id, execution) or load(id)
    -- One of RQ's tools may have deleted the job, or changed its status.
    if not job or job.execution == execution and job.status ~= 'started' then job = settle(id) end
    if not job or job.execution ~= execution or job.status ~= 'started' then
        command('DEL', KEY.upload .. id .. ':' .. execution)
        return 'lost'
    end
    local cancelled = cancel_requested(job)
    -- Whoever cancelled was told that it worked, so no other ending may win the race.
    if cancelled and ending ~= '' and ending ~= 'cancelled' then return 'cancel' end

    -- The worker keeps its jobs and waits. A job that is ending is let through, since that is how memory is freed.
    if is_full and not cancelled and ending == '' then return 'full' end

    if #events > 0 then
        local logged = last_seq(job)
        local was_uploaded = HAS_RESULT[ending] and #outcome == 0
        -- If Redis has lost writes, the job resumes from what is left.
        if first_seq > logged + 1 or was_uploaded and not move_upload_into_place(job) then
            job = load(id)
            if job then put_back(job, now) end
            return 'lost'
        end
        for index = logged + 2 - first_seq, #events do append(job, events[index]) end
        if job.fingerprint ~= call.fingerprint then set(job, {fingerprint = call.fingerprint}) end
    end

    set_role(job, role)

    if ending == '' then return cancelled and 'cancel' or 'ok' end
    if ending == 'too long' then return pass_to_larger_worker(job, needs) and 'done' or 'largest' end
    if call.affinity and job.affinity and ending ~= 'handed back' and ending ~= 'failed' then note_served(job) end

    if ending == 'handed back' and call.crash then
        crashed(job, now)
    elseif ending == 'handed back' then
        put_back(job, now)
    elseif ending == 'cancelled' and #events == 0 then  -- The worker had not yet read its log.
        end_here(job, {finish_reason = ending})
    elseif ending == 'cancelled' or ending == 'timeout' then
        close(job, 'canceled')
    else
        close(job, ending == 'failed' and 'failed' or 'finished', outcome)
    end
    return 'done'
end

local verdicts, next_argument = {}, 2
for index, report in ipairs(call.reports) do
    local parts = table.remove(report)  -- How many arguments its outcome has.
    local outcome = {unpack(ARGV, next_argument, next_argument + parts - 1)}
    next_argument = next_argument + parts
    verdicts[index] = deliver(outcome, unpack(report))
end
return verdicts
