-- wrk's side of `harness.drive`, which passes its settings as LOAD_* variables.

local function setting(name) return os.getenv("LOAD_" .. name) end
local body_count, connections = tonumber(setting("BODIES")), tonumber(setting("CONNECTIONS"))
local drain_after = tonumber(setting("DRAIN_AFTER"))

local function body(number)
  local file = assert(io.open(setting("FOLDER") .. "/" .. number, "rb"))
  local content = file:read("*a")
  file:close()
  return content
end

wrk.method = "POST"
wrk.body = body(1)

-- A `request` function costs a copy each time, so a lone body goes without.
if body_count > 1 then
  local requests, turn = {}, 0
  function init()
    for number = 1, body_count do requests[number] = wrk.format(nil, nil, nil, body(number)) end
  end
  function request()
    turn = turn % body_count + 1
    return requests[turn]
  end
end

if drain_after then
  local ffi = require("ffi")
  ffi.cdef([[
    typedef struct { long seconds, nanoseconds; } moment;
    int clock_gettime(int clock, moment *result);
    int getpid(void);
    int kill(int pid, int signal);
  ]])
  local MONOTONIC, SIGINT, FOREVER_MS = 1, 2, 3600000
  local moment, started, parked = ffi.new("moment"), nil, 0

  -- wrk asks before each request how long the connection should wait.
  function delay()
    ffi.C.clock_gettime(MONOTONIC, moment)
    local now = tonumber(moment.seconds) + tonumber(moment.nanoseconds) / 1e9
    started = started or now
    if now - started < drain_after then return 0 end
    parked = parked + 1
    if parked == connections then
      drained_in = now - started
      wrk.thread:stop()
      ffi.C.kill(ffi.C.getpid(), SIGINT)  -- wakes wrk's main thread, which then reports
    end
    return FOREVER_MS
  end
end

local loader
function setup(thread) loader = thread end

function done(summary, latency)
  local errors, drained_in = summary.errors, loader:get("drained_in")
  local unanswered = drain_after and not drained_in and 1 or 0
  io.write(string.format(
    '\n{"per_second": %f, "median_ms": %f, "p99_ms": %f, "refused": %d, "broken": %d}',
    (summary.requests - errors.status) / (drained_in or summary.duration / 1e6),
    latency:percentile(50) / 1000, latency:percentile(99) / 1000, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout + unanswered))
end
