"""The relay's keys and entries in Redis. See docs/reference/relay-format.md.

A log is what Redis holds for one use of an id, and a random token names it. A stream's log has the
stream's events. A run's log has the run's events and those of everything under it, in the order of
their publishing. In Redis, the field that holds a token is called `run`, whichever kind the log is.
"""

import hashlib
import re

import attrs
import msgspec

from llmevents import ConfigError, Event, MessageStart, RequestStart, RunStart, event_from_dict
from llmevents import events as ev
from llmevents.helpers import fix_surrogates
from llmevents.relay.connection import logger

ALIVE, GIVEN_UP = b"alive", b"given-up"  # These are the values of a heartbeat key.
BEGINNING = b"0-0"  # This entry id comes before all others.
ANY_LOG = b""  # A cancel key holds this until its id has begun, and then the token of that log.

# Appends to one log. It skips what Redis has already, so a write can be repeated safely. It returns
# the seq that it wants next, which is an earlier one if Redis has lost some that the publisher has.
#
# KEYS: the log, its heartbeat ("pulse"), the id's latest log, the index, and the id's cancel key.
# ARGV: the token, the id, the retention ("keep") and the heartbeat's lifetime ("lease") in
# milliseconds, the oldest seq that the publisher still has, the seq of the first entry given, the
# token of the log that takes these events to consumers if that is another ("within"), "run" if the
# log is a run's, and then the entries. One that begins with "{" is an event, and any other says why
# the log was cut.
WRITE = """
local events, pulse, latest, index, cancel = unpack(KEYS)
local token, stream_id, keep, lease = unpack(ARGV, 1, 4)
local oldest, first, count = tonumber(ARGV[5]), tonumber(ARGV[6]), #ARGV - 8
local version, kind = 1, {}
if ARGV[8] == 'run' then version, kind = 2, {'kind', 'run'} end
local optional = ARGV[7] == '' and kind or {'within', ARGV[7], unpack(kind)}
local function data_of(seq) return ARGV[9 + seq - first] end

local function next_seq(depth)
  for _, entry in ipairs(redis.call('XREVRANGE', events, '+', '-', 'COUNT', depth)) do
    local _, _, name, value, _, data = unpack(entry[2], 1, 6)
    local seq = name == 'seq' and data and tonumber(string.match(value, '^%d+$'))
    if seq and (seq < first or data == data_of(seq)) then return seq + 1 end
  end
end

-- The index has no expiry, so under maxmemory Redis evicts everything else first. If the events of
-- many entries after `from` are gone, this trims the index up to the last of those. With `now`,
-- events that have simply expired do not count.
local function trim_evicted(from, now, count)
  local prefix, gone, last = string.sub(events, 1, #events - #token), 0, nil
  for _, entry in ipairs(redis.call('XRANGE', index, from, '+', 'COUNT', count)) do
    local _, _, _, its_token, _, _, _, its_keep = unpack(entry[2], 1, 8)
    local expired = now and string.match(entry[1], '%d+') + (tonumber(its_keep) or 0) < now
    if not expired and redis.call('EXISTS', prefix .. (its_token or '')) == 0 then
      gone, last = gone + 1, entry[1]
    end
  end
  return gone >= 100 and redis.call('XTRIM', index, 'MINID', last)
end

local stored = next_seq(1) or next_seq(100) or 0 -- The last entry may be a stranger's.
if stored < first and oldest < first then return stored end

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local last = redis.call('XREVRANGE', index, '+', '-', 'COUNT', 1)[1]
local new = stored == 0 and count > 0
local before = redis.pcall('SET', pulse, 'alive', 'PX', lease, 'GET')
local refused = type(before) == 'table'
if refused then
  -- With room for this write alone, Redis would evict the new log at once. So all that can go does,
  -- up to a limit that keeps the script short.
  for _ = 1, string.find(before.err, '^OOM') and 20 or 0 do
    if not trim_evicted('-', nil, 1000) then break end
  end
  before = redis.call('SET', pulse, 'alive', 'PX', lease, 'GET')
elseif new and string.byte(token) == string.byte('0') then
  -- One new log in sixteen looks for evicted logs. An older ACL may refuse that, hence pcall.
  pcall(trim_evicted, string.format('%.0f', math.max(0, now - keep)), now, 200)
end
if new or before == 'given-up' then
  local horizon = math.max(0, now - 24 * keep)
  -- The second number of an id counts the entries, so a consumer can tell how many it has missed.
  local id = '*'
  if last then
    local time, number = string.match(last[1], '(%d+)-(%d+)')
    id = string.format('%.0f-%.0f', math.max(now, tonumber(time)), number + 1)
  end
  redis.call('XADD', index, 'MINID', string.format('%.0f', horizon), id, 'v', version, 'run', token,
    'stream_id', stream_id, 'keep', keep, 'prev', last and last[1] or '0-0', unpack(optional))
end
if new then
  redis.call('XADD', latest, 'MAXLEN', 1, '*', 'v', version, 'run', token, 'stream_id', stream_id,
    'keep', keep, unpack(kind))
  if redis.pcall('GET', cancel) == '' then redis.call('SET', cancel, token, 'PX', keep) end
end
for seq = math.max(stored, first), first + count - 1 do
  local data = data_of(seq)
  local field = string.byte(data) == string.byte('{') and 'event' or 'cut'
  redis.call('XADD', events, '*', 'v', 1, 'seq', seq, field, data)
end
redis.call('PEXPIRE', events, keep)
redis.call('PEXPIRE', latest, keep)
return math.max(stored, first + count)
"""
WRITE_SHA = hashlib.sha1(WRITE.encode(), usedforsecurity=False).hexdigest()

_decode = msgspec.json.Decoder(dict).decode

Entry = tuple[bytes, list[bytes]]  # As Redis gives it: the id, then names and values by turns.


class LaterVersionError(ValueError):
    """The entry may be sound, but this release cannot read it."""


class Keys:
    """The names of the keys. Those of `old_runs` are only read: version 1 announced runs there."""

    def __init__(self, prefix: str) -> None:
        self._prefix = check_name("prefix", prefix)

    def index(self, old_runs: bool = False) -> str:
        return f"{self._prefix}:{'run-index' if old_runs else 'index'}"

    def latest(self, id: str, old_runs: bool = False) -> str:
        return f"{self._prefix}:{'run' if old_runs else 'stream'}:{id}"

    def events(self, token: str) -> str:
        return f"{self._prefix}:events:{token}"

    def heartbeat(self, token: str) -> str:
        return f"{self._prefix}:pulse:{token}"

    def cancel(self, id: str) -> str:
        return f"{self._prefix}:cancel:{id}"

    def decision(self, token: str, index: int) -> str:
        return f"{self._prefix}:decision:{token}:{index}"


@attrs.frozen
class Announcement:
    """An entry which says that a log has begun."""

    token: str
    stream_id: str
    keep: int  # This is the retention, in milliseconds.
    is_run: bool
    is_within_run: bool  # Consumers get its events from the log of a run.


@attrs.define
class EventEntry:
    """One `seq` of a log: an event, or the reason why the publisher `cut` the log off there.

    It has neither if the event's type was added by a later release.
    """

    seq: int
    event: Event | None = None
    cut: str | None = None


def check_name(what: str, name: object) -> str:
    if not (isinstance(name, str) and name):
        raise ConfigError(f"{what} must be a string, and not empty")
    return fix_surrogates(name)


def id_order(entry_id: bytes) -> tuple[int, int]:
    """An entry id as Redis orders it. The first number is its time, in milliseconds."""
    found = re.fullmatch(rb"(\d{1,19})-(\d{1,19})", entry_id)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def previous_id(entry: Entry) -> tuple[int, int]:
    """The id of the entry that came before this one in the index, even if it has been trimmed."""
    return id_order(_as_dict(entry).get(b"prev", b""))


def read_announcement(entry: Entry, old_runs: bool) -> Announcement:
    """Raises `ValueError`, in words that quote nothing of the entry."""
    fields = _fields(entry)
    token, stream_id = fields.get(b"run", b""), fields.get(b"stream_id")
    if not (token.isalnum() and stream_id):
        raise ValueError("it names no run and stream")
    names = token.decode(), stream_id.decode(errors="replace")
    is_run = old_runs or fields.get(b"kind") == b"run"
    return Announcement(*names, _number(fields, b"keep"), is_run, b"within" in fields)


def latest_announcement(stream_id: str, found: list[tuple[Entry, bool]]) -> Announcement | None:
    """`found` has the entries of an id's two `latest` keys, each with its key's `old_runs`."""
    latest = None
    for entry, old_runs in sorted(found, key=lambda each: id_order(each[0][0])):
        try:
            latest = read_announcement(entry, old_runs)
        except ValueError as error:
            logger.warning("passed over an announcement of stream %r: %s", stream_id, error)
    return latest


def read_event_entry(entry: Entry, stream_id: str, is_run: bool) -> EventEntry:
    """Raises `ValueError`, in words that quote nothing of the entry."""
    fields = _fields(entry)
    seq = _number(fields, b"seq")
    if b"cut" in fields:
        return EventEntry(seq, cut=fields[b"cut"][:200].decode(errors="replace"))
    try:
        data = _decode(fields.get(b"event", b""))
        is_new = (
            seq > 0 and isinstance(data.get("type"), str) and data["type"] not in ev.EVENT_CLASSES
        )
        event = None if is_new else event_from_dict(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise ValueError("it holds no event in JSON") from None
    if is_run:  # The log's seq is not the event's, and the later events may be a child's.
        in_place = seq > 0 or (isinstance(event, RunStart) and event.stream_id == stream_id)
    else:
        in_place = (data.get("stream_id"), data.get("seq")) == (stream_id, seq)
        in_place &= isinstance(event, MessageStart | RequestStart) == (seq == 0)
    if not in_place:
        raise ValueError("its event belongs elsewhere")
    return EventEntry(seq, event)


def _as_dict(entry: Entry) -> dict[bytes, bytes]:
    values = iter(entry[1])
    return dict(zip(values, values, strict=True))


def _fields(entry: Entry) -> dict[bytes, bytes]:
    fields = _as_dict(entry)
    if (version := _number(fields, b"v")) not in (1, 2):
        raise LaterVersionError(
            f"its format is version {version}, and this llmevents reads 1 and 2"
        )
    return fields


def _number(fields: dict[bytes, bytes], name: bytes) -> int:
    value = fields.get(name, b"")
    if not (value.isdigit() and len(value) < 19):
        raise ValueError(f"its {name.decode()} is missing, or no number")
    return int(value)
