-- What every script starts from: its arguments, the time, and commands that survive a damaged key.
-- Times are milliseconds on Redis's clock; `call.stamp` is the caller's time, in the form RQ displays.

local call = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- A full Redis refuses a write that can take memory, but only until the script has made some other write.
-- These two writes change nothing. The SET shows whether Redis is full, and the DEL lets the rest of the script write.
local is_full = type(redis.pcall('SET', KEY.nothing, '', 'XX')) == 'table'
redis.call('DEL', KEY.nothing)
local OUT_OF_MEMORY = 'OOM command not allowed'

local DAMAGED_KEY_TTL = 24 * 60 * 60

-- Like redis.call. A key of the wrong type would stop the script for every job in it, so such a key is moved aside.
local function command(name, key, ...)
    local reply = redis.pcall(name, key, ...)
    if type(reply) ~= 'table' or not reply.err then return reply end
    if not tostring(reply.err):find('WRONGTYPE') then error(reply) end
    redis.call('RENAME', key, KEY.damaged .. key)
    redis.call('EXPIRE', KEY.damaged .. key, DAMAGED_KEY_TTL)
    return redis.call(name, key, ...)
end

-- Everyone who listens also polls, so a user who may not publish is only slower.
local function announce(channel, message) redis.pcall('PUBLISH', channel, message) end

local LARGEST_NUMBER = 2 ^ 45  -- Over a thousand years, in milliseconds.

-- A stored field as a whole number that any command accepts, or false if it is missing or damaged.
local function integer(value)
    if not value then return false end
    local parsed = tonumber(value)
    return parsed ~= nil and math.abs(parsed) <= LARGEST_NUMBER and math.floor(parsed)
end

local function number(value) return tonumber(value or 0) or 0 end

local function starts_with(text, prefix) return text:sub(1, #prefix) == prefix end
