-- The queues that a worker has served, whether or not one does now. A key of another type lists none: as an error,
-- it would look like an outage, and stop the gateway's calls even to the models that it was started with.

local queues = redis.pcall('ZRANGEBYSCORE', KEY.served, now / 1000, '+inf')
return queues.err and {} or queues
