-- For each of `call.callers`, one page of a job's log: its events from seq `first` on, until they come to PAGE_BYTES.
-- With `only_if_ended`, a job that has not ended gives no events.
-- Once the replies come to PAGE_BYTES in all, the remaining callers get none.
-- A reply is nil for an unknown job, and otherwise a list of:
--   the seq before the log's first event
--   1 if the job has ended
--   the events
--   the log's last seq
--   the job's queue
--   its request, if the caller wants a result and the job was cancelled before it started
--   the first `mark_bytes` of the event before the page, which show a reader that the log is still the same
-- Uses: settle

local PAGE_BYTES = 256 * 1024
local SHORT_EVENT = 1024
local SHORT_EVENTS_AT_ONCE = 128

-- Only events with log-probabilities can take megabytes. Once a job writes tokens without them, no such event follows.
local function is_plain_output(event)
    return #event <= SHORT_EVENT and event:find('"token_ids":[', 1, true) and not event:find('"token_ids":[]', 1, true)
        and not event:find('"logprobs":', 1, true)
end

local bytes_read = 0

-- Redis cannot tell an event's size without reading it, so events that may be large are read one at a time.
local function read_page(key, index, length)
    local events, room, count = {}, PAGE_BYTES, 1
    while index < length and room > 0 do
        for _, event in ipairs(command('LRANGE', key, index, index + count - 1)) do
            if room <= 0 then break end
            events[#events + 1] = event
            room = room - #event
        end
        index = index + count
        count = is_plain_output(events[#events]) and SHORT_EVENTS_AT_ONCE or 1
    end
    bytes_read = bytes_read + PAGE_BYTES - room
    return events
end

local function read(caller)
    local job = settle(caller.id)
    if not job then return false end
    local key, base = KEY.log .. job.id, number(job.base)
    local length = command('LLEN', key)
    local index = math.max(0, caller.first - base - 1)

    local events = (job.ended or not caller.only_if_ended) and read_page(key, index, length) or {}
    local needs_request = caller.only_if_ended and job.ended and job.final == 'canceled' and length == 1
    local request = needs_request and command('HGET', job.key, 'data') or ''
    local has_mark = caller.mark_bytes and index > 0 and index <= length
    local before = has_mark and command('LINDEX', key, index - 1) or ''
    bytes_read = bytes_read + #request + #before
    local mark = before:sub(1, caller.mark_bytes or 0)
    return {base, job.ended and 1 or 0, events, base + length, job.queue, request, mark}
end

local replies = {}
for index, caller in ipairs(call.callers) do
    if bytes_read >= PAGE_BYTES then break end
    replies[index] = read(caller)
end
return replies
