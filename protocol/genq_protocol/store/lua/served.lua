-- The queues that a worker has served, whether or not one does now.

return redis.call('ZRANGEBYSCORE', KEY.served, now / 1000, '+inf')
