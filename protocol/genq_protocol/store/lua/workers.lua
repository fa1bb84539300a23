-- What each live worker last said of itself.

local workers = {}
for index, key in ipairs(live_workers(KEY.workers)) do
    workers[index] = redis.call('HGET', key, 'genq_info')
end
return workers
