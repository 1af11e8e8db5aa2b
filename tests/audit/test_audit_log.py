"""Writing and verifying: tampering, crashes, a full disk, sharing and rotation."""

import base64
import codecs
import contextlib
import errno
import hashlib
import hmac
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
from audit_helpers import events_of, replayed, rich_events, write
from helpers import ROOT, WAIT, need_program, posix_only, rich_reply, run_python

from llmevents import Bus, ConfigError, Message, Request, to_dict
from llmevents.audit import AuditError, AuditLog, read, verify
from llmevents.testing import Reply

CHILD = {"env": os.environ | {"PYTHONPATH": str(ROOT)}}
EVENTS = rich_events()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.jsonl"


def lines_of(path):
    return path.read_bytes().splitlines(keepends=True)


@pytest.mark.parametrize("key", [None, b"secret"])
def test_the_chain_is_as_documented(path, key):
    log = write(path, EVENTS, key=key)
    head, salts = None, {}

    def sha256(data):
        return hashlib.sha256(data).hexdigest().encode()

    for n, line in enumerate(path.read_bytes().splitlines()):
        record = json.loads(line)
        if "d" in record:
            anchor, _, _, _, seal = record["d"]
            whole = line[: -len(seal) - 5]
            front = b",".join(whole.split(b",")[:3])
            body = b'%s%s,["%s"]' % (head.encode(), front, sha256(salts[anchor] + whole))
            mac = base64.b64encode(hmac.digest(key, body, "sha256")[:6]) if key else b""
            head = sha256(body + mac)[:42].decode()
            assert seal.encode() == mac + base64.b64encode(bytes.fromhex(head))
            continue
        assert (record["v"], record["n"], record["prev"]) == (3, n, head)
        body = line[: -75 - 73 * bool(key)]
        if "salt" in record:
            salts[n] = record["salt"].encode()
            kept = line[: record["keep"]].replace(b',"salt":"%s"' % salts[n], b"", 1)
            blank = body.rpartition(b',"blank":{')[2]
            body = kept + b"," * (blank != b"}") + blank + b',"erased":"%s"' % sha256(body)
        if key:
            assert record["mac"] == hmac.digest(key, body, "sha256").hex()
            body += b',"mac":"%s"' % record["mac"].encode()
        head = sha256(body).decode()
        assert record["hash"] == head
    assert b'{"d":' in path.read_bytes()
    report = verify(path, key)
    assert (report.ok, report.records, report.head) == (True, len(EVENTS) + 1, head)
    assert log.head == head
    assert [(event, event.time) for event in read(path)] == [(e, e.time) for e in EVENTS]


def test_jq_reads_it(path):
    def jq(*arguments):
        done = subprocess.run(
            [need_program("jq"), *arguments, path], capture_output=True, check=True
        )
        return done.stdout.decode()

    write(path, EVENTS)
    usage = jq("-c", 'select(.event.type == "message_end").event.message.usage')
    assert json.loads(usage) == to_dict(EVENTS[-1])["message"]["usage"]
    path.write_bytes(path.read_bytes() + b'{"v":')
    events = jq("-cR", "fromjson? | .event // empty").splitlines()
    shown = [event for event in map(json.loads, events) if "delta" not in event]
    assert shown == [to_dict(event) for event in EVENTS if not hasattr(event, "delta")]


def test_each_record_is_in_the_file_at_once_and_synced_at_the_end(path, monkeypatch):
    synced, fsync = [], os.fsync
    with AuditLog(path) as log:
        monkeypatch.setattr(os, "fsync", lambda fd: (synced.append(len(lines_of(path))), fsync(fd)))
        for count, event in enumerate(EVENTS, 2):
            log.on_any(event)
            assert len(lines_of(path)) == count
        assert synced == [len(EVENTS) + 1]


def test_every_edit_insertion_deletion_and_swap_is_found(path):
    write(
        path,
        [
            attrs.evolve(EVENTS[0], request=Request(model="m", messages=(Message.user("Hi"),))),
            *EVENTS[1:3],
        ],
    )
    write(path, EVENTS[3:6])
    good = lines_of(path)

    def bad_line(lines):
        path.write_bytes(b"".join(lines))
        report = verify(path)
        assert not report.ok and report.problem
        return report.bad_line

    for i, line in enumerate(good):
        before, after = good[:i], good[i + 1 :]
        for at in range(0, len(line) - 1, 3):
            edited = line[:at] + bytes([line[at] ^ 1]) + line[at + 1 :]
            assert bad_line([*before, edited, *after]) == i + 1
        assert bad_line([*before, line, line, *after]) == i + 2
        assert bad_line([*before, line[:40] + b"\n", line, *after]) == i + 1
        if after:
            assert bad_line(before + after) == i + 1
            assert bad_line(after) == 1
            # A prune may leave a gap after line 1, so there it is the next line that is wrong.
            assert bad_line([*before, after[0], line, *after[1:]]) == i + 1 + (i == 1)


def test_expect_head_shows_a_removed_tail_and_a_rewrite(path):
    head = write(path, EVENTS).head
    good = lines_of(path)
    write(path, rich_events("later"))
    assert verify(path, expect_head=head.upper())
    path.write_bytes(b"".join(good[:-1]))
    assert verify(path) and not verify(path, expect_head=head)
    path.write_bytes(b"")
    assert not verify(path)
    write(path, rich_events("forged"))
    assert verify(path) and "rewritten" in verify(path, expect_head=head).problem


def test_keys(path, tmp_path):
    write(path, EVENTS, key="right")
    before = path.read_bytes()
    assert b"right" not in before and verify(path, b"right")
    assert "none was given" in verify(path).problem
    assert "key is wrong" in verify(path, "wrong").problem
    for key, cause in ((None, "a key, and none was given"), ("wrong", "another key")):
        with pytest.raises(AuditError, match=cause):
            AuditLog(path, key=key)
    assert path.read_bytes() == before
    write(tmp_path / "plain", EVENTS)
    assert "without one" in verify(tmp_path / "plain", "right").problem
    with pytest.raises(AuditError, match="written without one"):
        AuditLog(tmp_path / "plain", key="right")


VICTIM = """
import sys
from llmevents.audit import AuditLog
from llmevents.testing import Fault, Reply
log = AuditLog(sys.argv[1])
stream = Reply("Half of the answer", fault=Fault.stall("Half of ")).stream(stream_id="victim")
stream.subscribe(log, critical=True)
stream.on_text_delta(lambda event: print("logged", flush=True))
stream.run()
"""


def test_a_killed_process(path):
    command = [sys.executable, "-c", VICTIM, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **CHILD) as child:
        try:
            assert child.stdout.readline().strip() == b"logged"
        finally:
            child.kill()
            child.wait(WAIT)
    # A signal cannot be timed to land inside a write, so add what that would leave.
    left = path.read_bytes() + b'{"v":2,"n":4,"prev":"0'
    path.write_bytes(left)
    report = verify(path)
    assert (report.ok, report.torn, report.unfinished) == (True, ((path, 5),), ("victim",))
    write(path, EVENTS)
    report = verify(path)
    assert (report.ok, report.torn, report.unfinished) == (True, ((path, 5),), ("victim",))
    assert path.read_bytes().startswith(left)
    events = replayed(path)
    cut = events[-len(EVENTS) - 1].message
    assert (cut.text, cut.complete, cut.error.kind) == ("Half of ", False, "truncated")
    assert events[-len(EVENTS) :] == EVENTS
    lines = lines_of(path)
    for tampered in ([], [b'{"v":1,"n":4,"other\n']):
        path.write_bytes(b"".join(lines[:4] + tampered + lines[5:]))
        assert verify(path).bad_line == 5


def test_a_crash_at_any_byte_and_another_while_recovering(path):
    write(path, EVENTS[:1])
    whole = path.read_bytes()
    for size in [*range(1, 8), *range(8, len(whole), 23), len(whole) - 1]:
        path.write_bytes(whole[:size])
        write(path, [])
        path.write_bytes(left := path.read_bytes()[:-30])
        write(path, EVENTS[:2])
        assert verify(path) and path.read_bytes().startswith(left)
        assert list(read(path))[-2:] == EVENTS[:2]


FULL_DISK = """
import os, resource, sys
from llmevents import Bus, StreamError
from llmevents.audit import AuditError, AuditLog
from llmevents.testing import Reply

def leave(room):
    size = os.path.getsize(sys.argv[1]) + room if room else resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

log, heard = AuditLog(sys.argv[1]), []
bus = Bus(on_error=lambda error, event, subscriber: heard.append(error))
reply = Reply("word " * 50)

leave(1500)
with bus.subscribe(log, critical=False):
    stream = reply.stream(bus=bus, stream_id="gap")
    stream.on_text_delta(lambda event: len(heard) == 3 and leave(None))
    assert stream.run().complete
assert [type(error) for error in heard] == [AuditError] * 3

leave(1500)
bus.subscribe(log)
try:
    reply.stream(bus=bus, stream_id="stopped").run()
except StreamError as error:
    print(error, len(error.partial.text) < 100)
try:
    log.close()
except AuditError as error:
    print(error)
"""


@posix_only
def test_a_full_disk(path):
    done = run_python("-c", FULL_DISK, path, **CHILD)
    assert done.returncode == 0, done.stderr
    stopped, closed = done.stdout.splitlines()
    assert stopped.startswith("subscriber:") and stopped.endswith("True")
    assert "File too large" in stopped and "events lost: " in closed
    report = verify(path)
    # Each stream lost three events. The count that the log had no room for is in its lock file.
    assert (report.ok, report.intact, report.lost) == (False, True, 6)
    assert (report.torn, report.unfinished) == ((), ("stopped",))
    write(path, [])
    assert verify(path).lost == 6
    assert replayed(path, "gap")[-1].message.text == "word " * 50
    assert not replayed(path, "stopped")[-1].message.complete


@posix_only
def test_files_are_private(path):
    path.touch(0o644)
    write(path, EVENTS, max_bytes=2000)
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}


@pytest.mark.parametrize("redact", [None, ["Oslo"]])
def test_threads_share_a_rotating_log(path, redact):
    bus = Bus(on_error="raise")
    with AuditLog(path, max_bytes=20_000, redact=redact) as log, ThreadPoolExecutor(8) as pool:
        bus.subscribe(log, critical=True)
        list(pool.map(lambda _: rich_reply().stream(bus=bus).run(), range(24)))
    assert verify(path).head == log.head
    assert sum(event.type == "tool_call_end" for event in replayed(path)) == 48


def test_rotation(path):
    write(path, EVENTS, max_bytes=1500)
    first, second, *_ = sorted(path.parent.glob("*.0*"))
    assert list(read(path)) == replayed(path) == EVENTS
    count = verify(path).records
    path.rename(f"{path}.{count - 1:012}")  # As a crash in mid-rotation leaves it.
    assert verify(path).records == count
    write(path, [])
    assert verify(path).records == count + 1
    archived, kept = verify(first).head, second.read_bytes()
    second.unlink()
    assert "removed" in verify(path).problem
    second.write_bytes(kept)
    first.unlink()
    assert archived in verify(path).problem
    assert verify(path, after=archived)


@pytest.mark.parametrize(
    ("save", "can_continue"),
    [
        (lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"), True),
        (lambda data: data.rstrip(), True),
        (lambda data: data + b"\r\n", True),
        (lambda data: data.replace(b"\n", b"\r"), False),
        (lambda data: data.decode().encode("utf-16"), False),
        (lambda data: data.decode().encode("utf-32"), False),
    ],
)
def test_a_log_that_an_editor_saved(path, save, can_continue):
    head = write(path, EVENTS).head
    path.write_bytes(save(path.read_bytes()))
    assert verify(path).head == head and list(read(path)) == EVENTS
    if can_continue:
        write(path, EVENTS)
        assert verify(path).records == 2 * len(EVENTS) + 2
    else:
        with pytest.raises(AuditError, match="does not end as an audit log"):
            AuditLog(path)


@pytest.mark.parametrize("text", ["my notes", "my notes\n", '{"a": 1}\n', '{"v":"1"}'])
def test_another_file_is_left_alone(path, text):
    path.write_text(text)
    with pytest.raises(AuditError, match="does not end as an audit log"):
        AuditLog(path)
    assert path.read_text() == text and verify(path).bad_line == 1
    with pytest.raises(AuditError, match="line 1: it is not an audit record"):
        list(read(path))


def test_reading_a_line_that_is_being_written(path):
    write(path, EVENTS)
    whole = path.read_bytes()

    def finish_the_line(done, total):  # Called once the first line has been read.
        path.write_bytes(whole)

    path.write_bytes(whole[:20])
    assert verify(path, progress=finish_the_line).bad_line is None


@posix_only
def test_a_pipe_is_not_replayed_as_nothing(path):
    os.mkfifo(path)
    with pytest.raises(AuditError, match="is a pipe"):
        replayed(path)


def test_a_later_version_is_named(path):
    path.write_text('{"v":4,"hash":"","shape":"new"}\n')
    assert "version 4" in verify(path).problem


def test_half_a_surrogate_in_a_request(path, llm_server):
    llm_server.add("Hi")
    with AuditLog(path) as log:
        (client := llm_server.client()).bus.subscribe(log, critical=True)
        client.chat("caf\udce9")
    assert next(read(path)).request.messages == (Message.user("caf\ufffd"),)


def test_mistakes(path):
    wrong = {"level": "event", "key": "", "max_bytes": 0, "redact": ["("]}
    for name, value in [*wrong.items(), ("redact", [b"x"]), ("redact", 5)]:
        with pytest.raises(ConfigError, match=name):
            AuditLog(path, **{name: value})
    assert not path.exists()
    for place, words in [(path / "missing" / "log", "cannot write"), (path.parent, "regular")]:
        with pytest.raises(AuditError, match=words):
            AuditLog(place)
    with pytest.raises(AuditError, match="is closed"):
        write(path, []).on_any(EVENTS[0])


@pytest.mark.parametrize("refusal", [None, errno.ENOTSUP, errno.EIO])
def test_where_there_is_a_full_sync_it_is_used(refusal, tmp_path, monkeypatch):
    """As on macOS. Some file systems lack it, and then `fsync` has to do."""
    fcntl, calls = pytest.importorskip("fcntl"), []
    log = AuditLog(tmp_path / "log")

    def full_sync(descriptor, command):
        calls.append(command)
        if refusal:
            raise OSError(refusal, "refused")

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", full_sync)
        patch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
        with pytest.raises(AuditError) if refusal == errno.EIO else contextlib.nullcontext():
            log.on_any(rich_events()[-1])
    log.close()
    assert calls == [51, "fsync"][: 1 + (refusal == errno.ENOTSUP)]


def test_a_lock_that_is_never_free_is_named(path, monkeypatch):
    """Earlier releases hold `<name>.lock` for as long as the log is open."""
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr("llmevents.audit.lock._PATIENCE", 0)
    with open(f"{path}.lock", "a") as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        with pytest.raises(AuditError, match="does not share it"):
            AuditLog(path)


@pytest.mark.parametrize("key", [None, "k"])
def test_an_answer_in_200_deltas_takes_under_20_kb(path, key):
    events = events_of(Reply("word" * 200, delta_size=4).stream())
    write(path, events, key=key)
    assert path.stat().st_size < 20_000
    assert [(event, event.time) for event in read(path)] == [(e, e.time) for e in events]


def test_odd_files_meet_the_limits(path, monkeypatch):
    monkeypatch.setattr("llmevents.audit.lines.MAX_LINE", 2**20)
    start = to_dict(EVENTS[0]) | {"request": {"model": "m", "messages": [], "system": None}}
    bodies = [{"piece": {"value": None}, "shared": {"value": n - 1} if n else {}} for n in range(9)]
    bodies += [{"event": start, "shared": {"request/system": 8}}]
    nested = (
        json.dumps({"v": 2, "n": n, "prev": "", "hash": ""} | b) for n, b in enumerate(bodies)
    )
    for text, words in [
        ("\0" * 2**22, "longer than the limit"),
        ('{"v":2,"n":\n' * 2000, "line 1001: it is not an audit record"),
        ("\n".join(nested), "nested more than 3 deep"),
    ]:
        path.write_text(text)
        with pytest.raises(AuditError, match=words):
            list(read(path))
