-- Create the jobs that do not exist yet, or none if an id is taken by another request.
-- Returns {the taken id or '', the queues that no worker serves}.

for _, new in ipairs(call.jobs) do
    local key = KEY.job .. new.id
    if redis.call('EXISTS', key) == 1 and redis.call('HGET', key, 'genq_digest') ~= new.fields.genq_digest then
        return {new.id, {}}
    end
end
if call.check_only then return {'', {}} end

local seen, unserved = {}, {}
for index, new in ipairs(call.jobs) do
    if redis.call('EXISTS', KEY.job .. new.id) == 0 then
        local fields = {'data', ARGV[index + 1]}
        for name, value in pairs(new.fields) do
            fields[#fields + 1] = name
            fields[#fields + 1] = value
        end
        -- The first write is one that a full Redis refuses, so that it refuses the whole script.
        redis.call('HSET', KEY.job .. new.id, unpack(fields))
        redis.call('DEL', KEY.log .. new.id)  -- One left by RQ's own delete would shift the new job's seq.
        local job = load(new.id)
        open(job)
        enqueue(job, 'RPUSH')
        if not seen[job.queue] and #live_workers(KEY.workers_of .. job.queue) == 0 then
            unserved[#unserved + 1] = job.queue
        end
        seen[job.queue] = true
    end
end
settle_overdue()
return {'', unserved}
