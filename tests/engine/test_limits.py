import re
import sys

import pytest
from helpers import DONE, ROOT, chunk, feed, fragment, reply_of, run_python

from llmevents import Policy, to_dict


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_hostile_bodies_meet_their_limit_within_a_gibibyte():
    done = run_python(ROOT / "tests/stress/limits.py")
    assert done.returncode == 0, done.stderr
    assert dict(re.findall(r"(.*): limit: .*Policy\.(\w+)", done.stdout)) == {
        "endless line": "max_frame_bytes",
        "endless comment": "max_frame_bytes",
        "endless data lines": "max_frame_bytes",
        "endless json": "max_frame_bytes",
        "gzip bomb": "max_frame_bytes",
        "endless answer": "max_message_bytes",
        "endless wide answer": "max_message_bytes",
        "endless arguments": "max_message_bytes",
        "endless citations": "max_message_bytes",
        "endless server input": "max_message_bytes",
        "a million blocks": "max_blocks",
        "a million calls": "max_blocks",
        "a million nameless calls": "max_blocks",
        "a million open parts": "max_blocks",
        "deep frame": "max_json_depth",
        "deep arguments": "max_json_depth",
        "arguments just too deep": "max_json_depth",
    }, done.stdout


@pytest.mark.parametrize(
    ("field", "fits", "body"),
    [
        ("max_frame_bytes", len(chunk(content="abc")) - 2, chunk(content="abc")),
        ("max_message_bytes", 6, chunk(content="ab") + chunk(content="éé")),
        ("max_blocks", 2, chunk(reasoning="a") + chunk(content="b")),
        ("max_json_depth", 3, fragment('{"a":[[1]]}', "f", "c")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_is_exact(field, fits, body):
    assert reply_of(body + DONE, policy=Policy(**{field: fits})).complete
    assert field in reply_of(body + DONE, policy=Policy(**{field: fits - 1})).error.detail


def test_the_deepest_allowed_arguments_can_be_stored():
    message = reply_of(fragment('{"a":' * 200 + "1" + "}" * 200, "f", "c") + DONE)
    assert to_dict(message)["parts"][0]["arguments"] == message.tool_calls[0].arguments


def test_a_large_frame_in_small_reads():
    body = chunk(content="a" * 20 * 2**20) + DONE
    events = feed(body[at : at + 1024] for at in range(0, len(body), 1024))
    assert len(events[-1].message.text) == 20 * 2**20
