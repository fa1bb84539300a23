-- A job's request as it is stored, or '' if it has none.
-- Uses: call

return command('HGET', KEY.job .. call.id, 'data') or ''
