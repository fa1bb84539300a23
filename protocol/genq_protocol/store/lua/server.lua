-- What Redis says of its memory and of clustering. Either is '' if this user may not ask.

local function info(section)
    local reply = redis.pcall('INFO', section)
    return type(reply) == 'string' and reply or ''
end
return {info('memory'), info('cluster')}
