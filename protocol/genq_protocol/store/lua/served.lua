-- The queues that a worker has served, whether or not one does now.
-- Uses: call

return command('ZRANGEBYSCORE', KEY.served, now / 1000, '+inf')
