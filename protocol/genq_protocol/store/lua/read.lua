-- A job's events from seq `call.first` on. Returns {the seq before the log's first, 1 if the job has ended,
-- the events, the last seq, its queue, its request if it ended without ever starting}, or nil for an unknown job.

local job = settle(call.id)
if not job then return nil end
local base = number(job.base)
local events = redis.call('LRANGE', KEY.log .. job.id, math.max(0, call.first - base - 1), -1)
local request = job.ended and last_seq(job) == base + 1 and redis.call('HGET', job.key, 'data') or ''
return {base, job.ended and 1 or 0, events, last_seq(job), job.queue, request}
