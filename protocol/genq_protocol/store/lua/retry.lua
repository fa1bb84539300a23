-- Queue a failed or cancelled job afresh. Returns the status that it had, or '' for an unknown job.

refuse_if_full()
local job = settle(call.id)
if not job then return '' end
local status = job.status
if status == 'failed' or status == 'canceled' then
    open(job)
    enqueue(job, 'RPUSH')
end
return status
