-- The queue's atomic operations. ARGV is: operation, key prefix, lease and expiry in ms, then its own arguments.
--
-- Keys, all under the prefix, and all expiring:
--   waiting            stream of the ids that no lane has claimed yet
--   leases             sorted set of claimed ids, by when their lease lapses
--   load               sorted set of all unfinished ids, by when they expire
--   request:<id>       hash: request, replies, entry, length, base, owner, lapses, finished, and t<offset> for
--                      each commit's tokens, as little-endian uint32
--   replies:<gateway>  stream of Updates
local prefix, lease_ms, expiry_ms = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local waiting, leases, load = prefix .. 'waiting', prefix .. 'leases', prefix .. 'load'
local clock = redis.call('TIME') -- one clock for everyone
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local FIRST = 5

local function key_of(id) return prefix .. 'request:' .. id end

local operations = {}

-- id, request, its length, reply stream, the most that may wait (0: no limit). Returns 0 if the queue is full.
function operations.submit()
  local id, request, length, replies, limit = unpack(ARGV, FIRST)
  local key = key_of(id)
  if redis.call('EXISTS', key) == 1 then return 1 end
  if tonumber(limit) > 0 and redis.call('XLEN', waiting) >= tonumber(limit) then return 0 end
  local entry = redis.call('XADD', waiting, '*', 'id', id)
  redis.call('HSET', key, 'request', request, 'replies', replies, 'entry', entry, 'length', length, 'base', length,
    'lapses', 0)
  redis.call('PEXPIRE', key, expiry_ms)
  redis.call('ZADD', load, now + expiry_ms, id)
  return 1
end

-- ids
function operations.remove()
  for i = FIRST, #ARGV do
    local id = ARGV[i]
    local entry = redis.call('HGET', key_of(id), 'entry')
    if entry then redis.call('XDEL', waiting, entry) end
    redis.call('DEL', key_of(id))
    redis.call('ZREM', leases, id)
    redis.call('ZREM', load, id)
  end
  return 1
end

-- reply stream, its last entry read, ids. Returns 1 for each id that a lane has or will get.
function operations.keep_alive()
  redis.call('XTRIM', ARGV[FIRST], 'MINID', ARGV[FIRST + 1])
  redis.call('ZREMRANGEBYSCORE', load, '-inf', now)
  local alive = {}
  for i = FIRST + 2, #ARGV do
    local id = ARGV[i]
    local entry = redis.call('HGET', key_of(id), 'entry')
    local is_queued = entry and (redis.call('ZSCORE', leases, id) or #redis.call('XRANGE', waiting, entry, entry) > 0)
    if is_queued then
      redis.call('PEXPIRE', key_of(id), expiry_ms)
      redis.call('ZADD', load, now + expiry_ms, id)
    end
    alive[#alive + 1] = is_queued and 1 or 0
  end
  return alive
end

-- count, owner key, the lapses that make a suspect, whether one is allowed.
-- Returns {request, committed tokens, lapses} for each claim.
function operations.claim()
  local count, owner = tonumber(ARGV[FIRST]), ARGV[FIRST + 1]
  local suspect_lapses, allow_suspect = tonumber(ARGV[FIRST + 2]), ARGV[FIRST + 3] == '1'
  local claims = {}

  local function take(id, new_lapses)
    local key = key_of(id)
    local request, offset, length, lapses = unpack(redis.call('HMGET', key, 'request', 'base', 'length', 'lapses'))
    if not request then return redis.call('ZREM', leases, id) end
    lapses = lapses + new_lapses
    if lapses == suspect_lapses then
      if not allow_suspect then return end
      allow_suspect = false
    end
    local pieces = {}
    while tonumber(offset) < tonumber(length) do
      pieces[#pieces + 1] = redis.call('HGET', key, 't' .. offset)
      offset = offset + #pieces[#pieces] / 4
    end
    redis.call('HSET', key, 'owner', owner, 'lapses', lapses)
    redis.call('ZADD', leases, now + lease_ms, id)
    claims[#claims + 1] = {request, table.concat(pieces), lapses}
  end

  for _, id in ipairs(redis.call('ZRANGE', leases, '-inf', '(' .. now, 'BYSCORE')) do
    if #claims < count then take(id, 1) end
  end
  while #claims < count do
    local entries = redis.call('XRANGE', waiting, '-', '+', 'COUNT', count - #claims)
    if #entries == 0 then break end
    for _, entry in ipairs(entries) do
      redis.call('XDEL', waiting, entry[1])
      take(entry[2][2], 0)
    end
  end
  return claims
end

-- For each commit: id, owner key, offset, tokens, whether it is final, Updates (empty to renew the lease only).
function operations.commit()
  local results, outboxes = {}, {}
  for i = FIRST, #ARGV, 6 do
    local id, key_given, offset, tokens, is_final, updates = unpack(ARGV, i, i + 5)
    local key = key_of(id)
    local owner, length, finished, replies = unpack(redis.call('HMGET', key, 'owner', 'length', 'finished', 'replies'))
    local is_held = owner == key_given and (updates == '' or tonumber(offset) <= tonumber(length))
    if is_held and not finished then
      redis.call('ZADD', leases, now + lease_ms, id)
      if updates ~= '' and tonumber(offset) == tonumber(length) then -- or else it is a resend
        if tokens ~= '' then
          redis.call('HSET', key, 't' .. offset, tokens, 'length', length + #tokens / 4, 'lapses', 0)
        end
        if is_final == '1' then
          redis.call('HSET', key, 'finished', 1)
          redis.call('ZREM', leases, id)
          redis.call('ZREM', load, id)
        end
        outboxes[replies] = outboxes[replies] or {}
        table.insert(outboxes[replies], updates)
      end
    end
    results[#results + 1] = is_held and 1 or 0
  end
  for replies, messages in pairs(outboxes) do
    redis.call('XADD', replies, '*', 'updates', table.concat(messages)) -- joined protobuf messages merge
    redis.call('PEXPIRE', replies, expiry_ms)
  end
  return results
end

-- For each claim: id, owner key.
function operations.abandon()
  for i = FIRST, #ARGV, 2 do
    if redis.call('HGET', key_of(ARGV[i]), 'owner') == ARGV[i + 1] then redis.call('ZADD', leases, 'XX', 0, ARGV[i]) end
  end
  return 1
end

local result = operations[ARGV[1]]()
for _, key in ipairs({waiting, leases, load}) do redis.call('PEXPIRE', key, expiry_ms) end
return result
