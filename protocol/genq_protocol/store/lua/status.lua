-- RQ's status of each job, or '' for an unknown one.

local statuses = {}
for index, id in ipairs(call.ids) do
    local job = settle(id)
    statuses[index] = job and job.status or ''
end
return statuses
