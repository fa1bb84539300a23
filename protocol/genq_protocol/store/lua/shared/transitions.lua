-- A job's changes of state: it is opened, released from its worker, put back on its queue, or closed.
-- Uses: record, lifetimes, queue, dependents

-- Start the job afresh with an empty log. The new log's seq continues from the old one's.
local function open(job)
    set(job, {base = last_seq(job), submitted = now})
    if job.ended then
        set(job, {
            ended = false, final = false, fingerprint = false, crashes = false, suspicion = false, ran = false,
            missed_trials = false, needs_context = false, needs_cache = false, waits_until = false,
        })
        command('HDEL', job.key, 'started_at', 'ended_at', 'worker_name')
        command('PERSIST', job.key)
        leave_registries(job)
    end
    command('DEL', KEY.log .. job.id, KEY.cancel .. job.id, KEY.results .. job.id)
    if job.group then enter(KEY.group .. job.group, job, '+inf') end
    start_queue_timeout(job)
end

-- End the job's current execution, if it has one.
local function release(job)
    if not job.execution then return end
    local execution = job.id .. ':' .. job.execution
    command('ZREM', KEY.leases, job.id)
    command('ZREM', KEY.started .. job.queue, execution)
    command('SREM', KEY.worker .. (job.worker or '') .. ':executions', execution)
    command('DEL', KEY.execution .. execution, KEY.executions .. job.id, KEY.upload .. execution)
    set(job, {execution = false, claimed = false, role = false})
end

-- Put a claimed job back on its queue, at the front unless `push` says otherwise. `stopped` is when it stopped running.
local function put_back(job, stopped, push)
    set(job, {ran = number(job.ran) + math.max(0, stopped - (job.claimed or stopped))})
    release(job)
    enqueue(job, push or at_front)
    if command('EXISTS', KEY.log .. job.id) == 1 then command('SADD', KEY.unexpiring, KEY.log .. job.id) end
end

-- End a job whose end event has been logged. `status` is RQ's status, which also names the job's registry.
local function close(job, status, outcome)
    release(job)
    set_status(job, status, 'ended_at')
    set(job, {ended = now, final = status})
    command('ZREM', KEY.deadlines, job.id)
    command('DEL', KEY.cancel .. job.id)
    if outcome and #outcome > 0 then command('XADD', KEY.results .. job.id, '*', unpack(outcome)) end
    enqueue_dependents(job)
    file_away(job)
    announce(CHANNEL.ended .. job.id, '')
end

-- A log can be tens of megabytes of log-probabilities, so it is searched and not decoded. Quotes within a JSON string
-- are escaped, so no text can look like one of these fields.
local function usage_in_log(job)
    local usage = {prompt_tokens = 0, completion_tokens = 0}
    for _, entry in ipairs(command('LRANGE', KEY.log .. job.id, 0, -1)) do
        local start = entry:sub(1, 100)
        if start:find('"type":%s*"started"') then
            usage.prompt_tokens = tonumber(entry:match('"prompt_tokens":%s*(%d+)') or usage.prompt_tokens)
        elseif not start:find('"type":%s*"prefill"') then
            local _, tokens = (entry:match('"token_ids":%s*%[(.-)%]') or ''):gsub('%d+', '')
            usage.completion_tokens = usage.completion_tokens + tokens
        end
    end
    return usage
end

-- End a job without its worker's help. `ending` holds the end event's finish_reason or error.
local function end_here(job, ending, outcome)
    append(job, cjson.encode({
        type = 'end', seq = last_seq(job) + 1, elapsed = math.max(0, now - (job.submitted or now)) / 1000,
        usage = usage_in_log(job), finish_reason = ending.finish_reason, error = ending.error,
    }))
    if job.status == 'queued' then dequeue(job) end
    if job.status == 'scheduled' or job.status == 'deferred' then
        command('ZREM', KEY[job.status] .. job.queue, job.id)
    end
    close(job, ending.error and 'failed' or 'canceled', outcome)
end
