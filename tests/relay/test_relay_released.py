"""The released relay, taken from git, beside today's on one Redis."""

import json
import subprocess
import zipfile

import pytest
from helpers import ROOT, WAIT, need_program, unavailable
from relay_helpers import turn, under, words

from llmevents import event_from_dict, to_dict
from llmevents.relay import RedisFollower, cancel

from relay_helpers import relay_fixture, unstarted_fixture  # noqa: F401  # isort: skip

RELEASE = "4ff5c62"
PRELUDE = """
import json, logging, os, sys
import llmevents
from llmevents import Bus, StreamError, event_from_dict, to_dict
from llmevents.relay import RedisConsumer, RedisFollower, RedisPublisher
assert not hasattr(llmevents, "Run"), llmevents.__file__
url, bus = os.environ["REDIS_URL"], Bus()
bus.subscribe(lambda event: print(json.dumps(to_dict(event))))
"""
CONSUMER = """
consumer, ends = RedisConsumer(url, "g", bus=bus), []
bus.on_message_end(lambda event: (ends.append(event), len(ends) == 4 and consumer.stop()))
consumer.run()
"""
FOLLOWER = """
try:
    RedisFollower(url, sys.argv[1], bus=bus, timeout=0.2).run()
except StreamError:
    pass
"""
PUBLISHER = """
with RedisPublisher(url) as publisher:
    for line in sys.stdin:
        publisher.on_any(event_from_dict(json.loads(line)))
"""


@pytest.fixture
def released(relay, tmp_path):
    """Runs a program with the release. Returns the events that it printed, and its log."""
    archive = tmp_path / "release.zip"
    command = [need_program("git"), "archive", "-o", archive, RELEASE, "llmevents"]
    if subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        unavailable(f"the git history that has commit {RELEASE} is not here")
    with zipfile.ZipFile(archive) as files:
        files.extractall(tmp_path / "release")

    def run(program, *args, given=()):
        options = {"cwd": tmp_path / "release", "stderr": subprocess.PIPE}
        process = relay.spawn("-c", PRELUDE + program, *args, **options)
        lines = "".join(json.dumps(to_dict(event)) + "\n" for event in given)
        printed, logged = process.communicate(lines, timeout=WAIT)
        assert process.returncode == 0, logged
        return [event_from_dict(json.loads(line)) for line in printed.splitlines()], logged

    return run


def as_released(events):
    """The release knows nothing of parents."""
    kept = ({k: v for k, v in to_dict(e).items() if not k.startswith("parent_")} for e in events)
    return list(map(event_from_dict, kept))


def test_a_released_consumer_gets_every_call_and_nothing_of_the_runs(relay, released):
    relay.publish(events := turn() + words("alone"))
    cancel(relay.url, "r")
    heard, logged = released(CONSUMER)
    calls = ("first", "inner", "last", "alone")
    assert {event.stream_id for event in heard} == set(calls)
    for id in calls:
        assert under(heard, id) == as_released(under(events, id))
    assert logged == "group 'g' is new to Redis: it begins at the oldest stream\n"
    assert relay.pending() == 0


def test_a_released_follower_reads_a_call_in_a_run_and_finds_no_run(relay, released):
    relay.publish(events := turn())
    assert released(FOLLOWER, "inner") == (as_released(under(events, "inner")), "")
    (_, end), logged = released(FOLLOWER, "r")
    assert "had no stream 'r'" in end.message.error.detail and not logged


def test_what_a_released_publisher_writes_opens_whole(relay, released):
    released(PUBLISHER, given=words())
    assert list(RedisFollower(relay.url, "s")) == relay.consume().ended() == words()
