-- RQ's status of each job, or '' for an unknown one. A job whose worker has gone silent is waiting for another.
-- Uses: settle

local function status_of(job)
    if not job then return '' end
    if job.status == 'started' and not has_live_owner(job) then return 'queued' end
    return job.status
end

local statuses = {}
for index, id in ipairs(call.ids) do statuses[index] = status_of(settle(id)) end
return statuses
