-- Clear a queue of the jobs that ended in it, a slice at a time from the back, so that the pass never holds Redis
-- for long. Earlier calls have checked and kept the last `call.kept` entries.
-- Returns {that count for the next call}, or {} once the front of the queue is reached.
-- Uses: call

local SLICE, GONE = 1000, ''

local key = KEY.queue .. call.queue
local ids = command('LRANGE', key, -(call.kept + SLICE), -(call.kept + 1))
local gone = 0
for index, id in ipairs(ids) do
    if redis.pcall('HGET', KEY.job .. id, 'status') ~= 'queued' then
        command('LSET', key, index - #ids - call.kept - 1, GONE)
        gone = gone + 1
    end
end
if gone > 0 then command('LREM', key, -gone, GONE) end
return #ids == SLICE and {call.kept + #ids - gone} or {}
