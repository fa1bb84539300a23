-- One page of a group's jobs. Returns {the next cursor, {{creation time, id}, ...}}.
-- Uses: lifetimes

local page = command('ZSCAN', KEY.group .. call.group, call.cursor, 'COUNT', 1000)
local members = {}
for index = 1, #page[2], 2 do
    local id = page[2][index]
    local fields = command('HMGET', KEY.job .. id, 'created_at', 'genq_group')
    if fields[2] == call.group then
        members[#members + 1] = {fields[1], id}
    else  -- It expired, or one of RQ's tools deleted it.
        command('ZREM', KEY.group .. call.group, id)
    end
end
tidy(KEY.group .. call.group)
return {page[1], members}
