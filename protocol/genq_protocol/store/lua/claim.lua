-- Take jobs from the first of `call.offers` whose queue has any. An offer is a queue and the room for it.
-- While a later offer's queue has jobs too, take no more than `call.most_overtaking`.
-- Returns {1 if it is worth asking again in a moment, {claim, ...}, {search, ...}, the number of offers whose
-- queues are now empty}, with a search for each offer tried.
-- A search is {the first job that did not fit or '', {{stretch, position, id}, ...}}.
--
-- Jobs that this worker cannot take are passed over, however many there are, so the search has to span many calls.
-- It has two stretches: 'foreign', the jobs at the front that only other workers can run, and 'postponed', which begins
-- at the first job that this worker may take later. A call looks at the start of each stretch, and then skips to its
-- entry in `offer.bookmarks`, which is where the last call stopped.
-- Uses: settle, quarantine, fleet, affinity

local LOOK_AHEAD = 500  -- Entries that one call will pass over or clear away.
local COURTESY = 100  -- Milliseconds for which a new job is left for a less busy worker.
local AFFINITY_WAIT = 40  -- Milliseconds for which it is left for the worker that has its prefix cached.
local INLINE_BYTES = 65536  -- A larger request is fetched by a call of its own, so that it delays no other job.

if is_full or command('EXISTS', KEY.suspended) == 1 then return {0, {}, {}, 0} end

local running = command('SCARD', KEY.worker .. call.worker .. ':executions')
local longest = math.min(call.size.context, call.size.cache)

-- Returns how many more jobs would make this worker as busy as the others, and the set of their weights' fingerprints.
local function survey(queue)
    local jobs, slots, fingerprints = command('LLEN', KEY.queue .. queue), 0, {}
    for _, worker in ipairs(workers_of(queue)) do
        if worker.slots > 0 then
            jobs = jobs + command('SCARD', worker.key .. ':executions')
            slots = slots + worker.slots
            fingerprints[worker.fingerprint] = true
        end
    end
    return math.ceil(jobs * call.slots / math.max(slots, call.slots)) - running, fingerprints
end

-- The cache that a job is expected to take at its start. Its size is an estimate that errs high, so a job that looks a
-- little too long may fit. One that is far too long takes no room, since it will fail before it runs.
local function expected_tokens(job)
    local size = job.needs_cache or math.max(0, number(job.size))
    return size > 2 * longest and 0 or math.min(size, longest)
end

-- A worker that has tokenised the job knows its needs exactly. Until then the estimate stands in for them.
local function needs_of(job)
    local estimate = number(job.size)
    return {context = job.needs_context or estimate, cache = job.needs_cache or estimate}
end

-- Returns the fields of `Claim` in genq_worker/jobs/assignment.py.
local function take(job)
    local execution = job.id .. ':' .. call.execution
    command('LREM', KEY.queue .. job.queue, 1, job.id)
    command('ZREM', KEY.deadlines, job.id)
    command('PERSIST', job.key)
    forget_served(job)
    set_status(job, 'started', 'started_at')
    set(job, {execution = call.execution, claimed = now, role = first_role(job)})
    if job.waits_until and shortfall(call.size, needs_of(job)) <= 0 then set(job, {waits_until = false}) end
    command('HSET', job.key, 'worker_name', call.worker)
    command('ZADD', KEY.leases, now + call.lease, job.id)
    -- RQ fails a started job once its score is in the past. Ours never is: the job is put back when its lease expires.
    command('ZADD', KEY.started .. job.queue, '+inf', execution)
    command('ZADD', KEY.executions .. job.id, '+inf', call.execution)
    command('SADD', KEY.worker .. call.worker .. ':executions', execution)
    command('HSET', KEY.execution .. execution, 'id', call.execution, 'job_id', job.id,
        'worker_name', call.worker, 'created_at', now / 1000, 'last_heartbeat', now / 1000)
    local is_small = command('HSTRLEN', job.key, 'data') <= INLINE_BYTES
    return {
        job.id, job.queue, is_small and command('HGET', job.key, 'data') or '', number(job.base), last_seq(job),
        math.max(0, number(job.crashes)), math.max(0, now - job.submitted), number(job.ran), job.fingerprint or '',
        job.role and 1 or 0, number(job.images), expected_tokens(job),
    }
end

local function needs_other_weights(job, fingerprints)
    if not job.fingerprint or job.fingerprint == call.fingerprint then return false end
    return fingerprints[job.fingerprint] or fleet_is_unknown()
end

local function needs_larger_worker(job)
    local needs = needs_of(job)
    local is_awaiting_one = now < number(job.waits_until) and shortfall(call.size, needs) > 0
    return is_awaiting_one or has_larger_worker(job, needs)
end

local function has_free_slot(worker)
    local key = KEY.worker .. worker
    return command('SCARD', key .. ':executions') < number(command('HGET', key, 'genq_slots'))
end

-- If Redis's clock has been set back, a job may seem to have been queued in the future.
local function was_queued_within(job, milliseconds) return math.abs(now - number(job.queued)) < milliseconds end

local function awaits_its_cache(job)
    local worker = was_queued_within(job, AFFINITY_WAIT) and served_by(job)
    return worker and worker ~= call.worker and has_free_slot(worker)
end

-- The position just after the bookmark. Entries ahead of it may have left the queue since it was made.
local function position_after(key, bookmark)
    if not bookmark then return 0 end
    if command('LINDEX', key, bookmark.position) == bookmark.id then return bookmark.position + 1 end
    return (command('LPOS', key, bookmark.id, 'MAXLEN', bookmark.position + LOOK_AHEAD) or -1) + 1
end

local function is_empty(offer) return command('EXISTS', KEY.queue .. offer.queue) == 0 end

local claims, ask_again = {}, false

-- Returns whether the queue has nothing more for us, so that a less urgent one may be tried.
-- It notes in `search` the first job that is too large for the room that is free now, and the next bookmarks.
local function fill(offer, search)
    if is_empty(offer) then return true end
    local key = KEY.queue .. offer.queue
    local share, fingerprints = survey(offer.queue)
    local position, has_its_share = 0, false
    local stretch, passed = 'foreign', 0

    local function pass_over(id)
        passed = passed + 1
        if passed > FRONT then search.bookmarks[stretch] = {stretch, position, id} end
        position = position + 1
        if passed == FRONT then position = math.max(position, position_after(key, offer.bookmarks[stretch])) end
    end

    local function postpone(id)
        if stretch == 'foreign' then stretch, passed = 'postponed', 0 end
        pass_over(id)
    end

    for _ = 1, LOOK_AHEAD do
        if #claims >= offer.jobs or offer.prefill_tokens <= 0 then return false end
        local id = command('LINDEX', key, position)
        if not id then return not has_its_share end
        local job = settle(id)
        if not job or job.status ~= 'queued' or job.queue ~= offer.queue then
            command('LREM', key, 1, id)
        elseif number(job.format) > FORMAT or needs_other_weights(job, fingerprints) or needs_larger_worker(job) then
            pass_over(id)
        elseif job.images and offer.with_images <= 0 then  -- The worker is still encoding other jobs' images.
            postpone(id)
        elseif position < FRONT and awaits_its_cache(job) then
            ask_again = true
            postpone(id)
        elseif #claims >= share and was_queued_within(job, COURTESY) and served_by(job) ~= call.worker then
            ask_again, has_its_share = true, true
            if position + 1 >= FRONT then return false end
            postpone(id)
        else
            local tokens = expected_tokens(job)
            -- Jobs that passed a blocked job will be preempted for it, so the cache that they hold counts as free.
            local is_reserved = offer.blocked and offer.blocked.id == id
            local room = is_reserved and offer.blocked.cache_tokens or offer.cache_tokens
            if tokens > math.max(room, 0) and running + #claims > 0 then
                search.blocked = search.blocked or id
                if not offer.may_pass then return false end
                postpone(id)
            elseif is_suspect(job) then  -- A suspect is claimed by itself.
                if #claims == 0 and call.can_quarantine then claims[1] = take(job) end
                return false
            else
                claims[#claims + 1] = take(job)
                offer.with_images = offer.with_images - (job.images and 1 or 0)
                offer.cache_tokens = offer.cache_tokens - tokens
                offer.prefill_tokens = offer.prefill_tokens - tokens
            end
        end
    end
    ask_again = true
    return not has_its_share
end

local function has_jobs_behind(index)
    for later = index + 1, #call.offers do
        if not is_empty(call.offers[later]) then return true end
    end
end

local searches = {}
for index, offer in ipairs(call.offers) do
    if has_jobs_behind(index) then offer.jobs = math.min(offer.jobs, call.most_overtaking) end
    local search = {bookmarks = {}}
    local is_exhausted = fill(offer, search)
    local bookmarks = {}
    for _, bookmark in pairs(search.bookmarks) do bookmarks[#bookmarks + 1] = bookmark end
    searches[index] = {search.blocked or '', bookmarks}
    if not is_exhausted or #claims > 0 then break end
end
local empty_queues = 0
for _, offer in ipairs(call.offers) do
    if is_empty(offer) then empty_queues = empty_queues + 1 end
end
return {ask_again and 1 or 0, claims, searches, empty_queues}
