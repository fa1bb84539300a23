-- RQ's status of each job, or '' for an unknown one.

allow_when_full()
local statuses = {}
for index, id in ipairs(call.ids) do
    local job = settle(id)
    statuses[index] = job and job.status or ''
end
return statuses
