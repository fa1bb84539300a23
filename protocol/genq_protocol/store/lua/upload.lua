-- Make an empty stream for a worker to upload a large result to. Returns its key, or '' if the job is not the worker's.
-- report.lua moves the stream into place when the job ends.
-- Uses: record

local LIFETIME = 24 * 60 * 60  -- It matters only if RQ deletes the job meanwhile and its worker dies.

local job = load(call.id)
if not job or job.execution ~= call.execution then return '' end
local key = KEY.upload .. job.id .. ':' .. job.execution
command('XADD', key, 'MAXLEN', 0, '*', 'empty', '')
command('EXPIRE', key, LIFETIME)
return key
