-- Queue a failed or cancelled job afresh. Returns the status that it had, or '' for an unknown job.
-- Uses: settle

local job = settle(call.id)
if not job then return '' end
local status = job.status
if status == 'failed' or status == 'canceled' then
    if is_full then return redis.error_reply(OUT_OF_MEMORY) end
    open(job)
    enqueue(job, at_back)
end
return status
