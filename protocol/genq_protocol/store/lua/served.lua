-- The queues that a worker has served, whether or not one does now.

return command('ZRANGEBYSCORE', KEY.served, now / 1000, '+inf')
