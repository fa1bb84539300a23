-- A job's request as it is stored, or '' if it has none.

return command('HGET', KEY.job .. call.id, 'data') or ''
