-- What Redis says of itself, or '' if this user may not ask. It touches no key, so it runs on any server.

local info = redis.pcall('INFO')
return type(info) == 'string' and info or ''
