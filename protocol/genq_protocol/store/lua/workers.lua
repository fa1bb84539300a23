-- What each live worker last said of itself.
-- Uses: fleet

local workers = {}
for index, key in ipairs(live_workers(KEY.workers)) do
    workers[index] = command('HGET', key, 'genq_info')
end
return workers
