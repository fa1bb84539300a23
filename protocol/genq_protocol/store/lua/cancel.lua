-- Cancel jobs, and with `call.delete` remove them too.
-- Returns {{for each: 1 if this call stopped it, 0 if something else had, -1 if it is unknown}, queues to sweep}.
-- Uses: settle

local function cancel(job)
    if job.ended then return 0 end
    if has_live_owner(job) then
        announce(CHANNEL.cancels .. job.worker, job.id)
        -- The owner writes the ending, because only it has the text that is being held back.
        if not call.delete then return command('SETNX', KEY.cancel .. job.id, 1) end
    end
    end_here(job, {finish_reason = 'cancelled'})
    return 1
end

local function delete(job)
    command('DEL', job.key, KEY.results .. job.id)
    clear_remains(job.id)
    leave_registries(job)
    if job.group then
        command('ZREM', KEY.group .. job.group, job.id)
        tidy(KEY.group .. job.group)
    end
end

local outcomes = {}
for index, id in ipairs(call.ids) do
    local job = settle(id)
    outcomes[index] = job and cancel(job) or -1
    if job and call.delete then delete(job) end
end
local queues = {}
for queue in pairs(unswept) do queues[#queues + 1] = queue end
return {outcomes, queues}
