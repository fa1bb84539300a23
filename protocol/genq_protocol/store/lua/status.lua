-- For each of `call.callers`, RQ's status of each of its `ids`, or '' for an unknown one.
-- A job whose worker has gone silent is waiting for another.
-- Uses: settle

local ENOUGH_JOBS = 200  -- Once this many have been looked up, the remaining callers get no reply.

local function status_of(job)
    if not job then return '' end
    if job.status == 'started' and not has_live_owner(job) then return 'queued' end
    return job.status
end

local replies, looked_up = {}, 0
for _, caller in ipairs(call.callers) do
    if looked_up >= ENOUGH_JOBS then break end
    local statuses = {}
    for index, id in ipairs(caller.ids) do statuses[index] = status_of(settle(id)) end
    replies[#replies + 1] = statuses
    looked_up = looked_up + #statuses
end
return replies
