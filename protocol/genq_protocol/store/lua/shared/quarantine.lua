-- Finds the job that is killing workers. The worker's side of this is genq_worker/jobs/quarantine.py.
--
-- When a worker dies, each job that may have caused it gains suspicion. A job with enough is a suspect: the next worker
-- pauses its other jobs and runs the suspect alone, so that another death can be blamed on that job only.
-- A claimed job's `role` is 'next' while it is a suspect that waits for the other jobs to pause, 'trial' while it runs
-- alone, and 'paused' while another job runs alone.
-- Uses: transitions

local function is_suspect(job) return number(job.suspicion) >= call.suspect_at end

-- The role that a job has when it is claimed, or false.
local function first_role(job) return is_suspect(job) and 'next' end

-- Store the role that a job's worker has reported, which is '' for none. A suspect that has run alone is cleared.
local function set_role(job, role)
    if (job.role or '') == role then return end
    if job.role == 'trial' then set(job, {suspicion = false, missed_trials = false}) end
    set(job, {role = role ~= '' and role})
end

-- A paused job cannot have been the cause. A suspect that has not begun to run may have been claimed by a worker that
-- was already failing, so it is excused once.
local function may_have_caused_death(job)
    if job.role == 'next' then return job.missed_trials > 1 end
    return job.role ~= 'paused'
end

-- Count a worker's death against a job. The job is put back, or fails if it has used up `call.crash.attempts`.
local function crashed(job, stopped)
    set(job, {crashes = number(job.crashes) + 1})
    if job.role == 'next' then set(job, {missed_trials = number(job.missed_trials) + 1}) end
    if may_have_caused_death(job) then set(job, {suspicion = number(job.suspicion) + 1}) end
    if number(job.suspicion) < call.crash.attempts then
        put_back(job, stopped)
    else
        end_here(job, {error = call.crash.error}, call.crash.outcome)
    end
end
