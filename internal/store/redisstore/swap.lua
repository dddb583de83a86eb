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
local call, pcall, keys, args = redis.call, redis.pcall, KEYS, ARGV
local before = call('MGET', unpack(keys))
local written, reply, size = {}, {0}, 1

for i = 1, #keys do
  local key, old, new = keys[i], args[3 * i - 2], args[3 * i - 1]
  local held = written[key] or before[i]
  local result

  if new == '' then
    if reply[1] == 0 then
      result = pcall('TIME')
      if not result.err then
        reply[1], result = result[1] * 1000000 + result[2], nil
      end
    end
  elseif not held then
    if old == '' then
      -- MGET shows a key of another type as missing. NX spares it.
      result = pcall('SET', key, new, 'PX', args[3 * i], 'NX')
      held = not result and ''
    end
  elseif held == new or (held == old and old ~= '') then
    result = pcall('SET', key, new, 'PX', args[3 * i])
  end

  if result and not result.err then
    written[key] = new
  else
    local ttl = -2
    if held and not result then
      ttl = pcall('PTTL', key)
      if type(ttl) == 'table' then result = ttl end
    end
    if result then
      -- The client must see READONLY itself to drop its connection. A full
      -- server goes on, so that it still answers duplicates.
      if not next(written) and not result.err:find('OOM', 1, true) then return result end
      held, ttl = result.err, -3
    end
    reply[size + 1], reply[size + 2], reply[size + 3] = i, held or '', ttl
    size = size + 3
  end
end
return reply
