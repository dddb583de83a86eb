-- Runs a batch of reads and compare-and-swaps, one for each key, in order.
--
-- ARGV has three items for each key: the expected value ('' for none), the new
-- value ('' to only read) and its time to live in milliseconds.
--
-- The reply is the clock in microseconds (0 unless something was only read),
-- then three items for each operation that stored nothing: its position, the
-- value held and that value's PTTL. A PTTL of -2 means that nothing is held,
-- and -3 that the operation failed, with the error in place of the value.
--
-- Nothing throws after the first write, so an error reply means no change.
local pcall, type, keys, args = redis.pcall, type, KEYS, ARGV
local before = redis.call('MGET', unpack(keys))
local written, reply, size = {}, {0}, 1

for i = 1, #keys do
  local key, old, new = keys[i], args[3 * i - 2], args[3 * i - 1]
  local held = written[key] or before[i]
  local stored, failure

  if new == '' then
    if reply[1] == 0 then
      local now = pcall('TIME')
      if now.err then failure = now else reply[1] = now[1] * 1000000 + now[2] end
    end
  elseif held == (old ~= '' and old) or held == new then
    -- MGET shows a key of another type as missing. GET makes SET spare it.
    local result = pcall('SET', key, new, 'PX', args[3 * i], 'GET')
    if type(result) ~= 'table' then
      written[key], stored = new, true
    elseif result.err:find('WRONGTYPE', 1, true) then
      held = ''
    else
      failure = result
    end
  end

  if not stored then
    local ttl = -2
    if held and not failure then
      ttl = pcall('PTTL', key)
      if type(ttl) == 'table' then failure = ttl end
    end
    if failure then
      -- The client must see READONLY itself to drop its connection. A full
      -- server goes on, so that it still answers duplicates.
      if not next(written) and not failure.err:find('OOM', 1, true) then return failure end
      held, ttl = failure.err, -3
    end
    reply[size + 1], reply[size + 2], reply[size + 3] = i, held or '', ttl
    size = size + 3
  end
end
return reply
