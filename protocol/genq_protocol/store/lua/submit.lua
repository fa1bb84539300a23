-- For each of `call.callers`, create its jobs that do not exist yet, or none if an id is taken by another request.
-- From ARGV[2] on come the `data` fields of the callers' jobs. A caller with `check_only` sends none, and creates none.
-- A reply is {the taken id or '', the queues that no worker serves}, or an error.
-- Uses: upkeep, fleet

-- The rest of the memory is left for the jobs already here to finish in. A Redis full of queued jobs could never empty.
local SHARE_FOR_NEW_JOBS = 0.9

local function refusal()
    local memory = redis.pcall('INFO', 'memory')
    local most = type(memory) == 'string' and number(memory:match('\nmaxmemory:(%d+)')) or 0
    if most > 0 and not memory:find('maxmemory_policy:noeviction') then
        return 'ERR it may evict jobs. Set its maxmemory-policy to noeviction.'
    elseif is_full or most > 0 and number(memory:match('used_memory:(%d+)')) > SHARE_FOR_NEW_JOBS * most then
        return OUT_OF_MEMORY
    end
end

local function create(new, data)
    local fields = {'data', data}
    for name, value in pairs(new.fields) do
        fields[#fields + 1] = name
        fields[#fields + 1] = value
    end
    command('HSET', KEY.job .. new.id, unpack(fields))
    command('DEL', KEY.log .. new.id)  -- One left by RQ's own delete would shift the new job's seq.
    local job = load(new.id)
    open(job)
    enqueue(job, at_back)
    return job
end

local refused, is_served = refusal(), {}

local function submit(caller, first_argument)
    local any_new = false
    for _, new in ipairs(caller.jobs) do
        local key = KEY.job .. new.id
        if command('EXISTS', key) == 0 then
            any_new = true
        elseif command('HGET', key, 'genq_digest') ~= new.fields.genq_digest then
            return {new.id, {}}
        end
    end
    if caller.check_only then return {'', {}} end
    if any_new and refused then return redis.error_reply(refused) end

    local seen, unserved = {}, {}
    for index, new in ipairs(caller.jobs) do
        if command('EXISTS', KEY.job .. new.id) == 0 then
            local queue = create(new, ARGV[first_argument + index - 1]).queue
            if is_served[queue] == nil then is_served[queue] = #live_workers(KEY.workers_of .. queue) > 0 end
            if not (is_served[queue] or seen[queue]) then unserved[#unserved + 1] = queue end
            seen[queue] = true
        end
    end
    return {'', unserved}
end

local replies, next_argument = {}, 2
for index, caller in ipairs(call.callers) do
    replies[index] = submit(caller, next_argument)
    if not caller.check_only then next_argument = next_argument + #caller.jobs end
end
settle_overdue()
return replies
