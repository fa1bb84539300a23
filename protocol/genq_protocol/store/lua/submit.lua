-- Create the jobs that do not exist yet, or none if an id is taken by another request.
-- Returns {the taken id or '', the queues that no worker serves}.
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

local any_new = false
for _, new in ipairs(call.jobs) do
    local key = KEY.job .. new.id
    if command('EXISTS', key) == 0 then
        any_new = true
    elseif command('HGET', key, 'genq_digest') ~= new.fields.genq_digest then
        return {new.id, {}}
    end
end
if call.check_only then return {'', {}} end
local refused = any_new and refusal()
if refused then return redis.error_reply(refused) end

local seen, unserved = {}, {}
for index, new in ipairs(call.jobs) do
    if command('EXISTS', KEY.job .. new.id) == 0 then
        local fields = {'data', ARGV[index + 1]}
        for name, value in pairs(new.fields) do
            fields[#fields + 1] = name
            fields[#fields + 1] = value
        end
        command('HSET', KEY.job .. new.id, unpack(fields))
        command('DEL', KEY.log .. new.id)  -- One left by RQ's own delete would shift the new job's seq.
        local job = load(new.id)
        open(job)
        enqueue(job, at_back)
        if not seen[job.queue] and #live_workers(KEY.workers_of .. job.queue) == 0 then
            unserved[#unserved + 1] = job.queue
        end
        seen[job.queue] = true
    end
end
settle_overdue()
return {'', unserved}
