"""Coverage-guided fuzzing of the framers and decoders, with atheris.

usage: fuzz.py [libFuzzer options, such as -max_total_time=300]
"""

import importlib
import re
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["llmevents"]):
    from llmevents import Parser, Policy, Thinking, ToolCall, event_from_dict, to_dict
    from llmevents.formats.registry import FORMATS, decoder_for

    DECODERS = [decoder_for(format) for format in FORMATS]

from llmevents.testing import Reply, check_grammar

TESTS = Path(__file__).parent.parent
CHOICES = [None, *FORMATS]
POLICIES = [
    *(Policy.DEFAULT, Policy.LENIENT, Policy.STRICT, Policy(think_tags=True)),
    *(Policy(max_blocks=2), Policy(max_message_bytes=200), Policy(max_frame_bytes=120)),
]


def events_of(reads, format, policy, cancel):
    parser = Parser(format, policy=policy, stream_id="s")
    events = [event for data in reads for event in parser.feed(data)]
    return events + (parser.cancel() if cancel else parser.close())


def one_input(data):
    """Three bytes choose the format, the policy and the size of a read. The rest is the body."""
    if len(data) < 3:
        return
    format, policy = CHOICES[data[0] % len(CHOICES)], POLICIES[data[1] % len(POLICIES)]
    size, cancel, body = 1 + data[2] % 64, data[2] > 220, data[3:]
    events = events_of([body], format, policy, cancel)
    check_grammar(events)
    error = events[-1].message.error
    assert not (error and "a bug in it" in error.detail), error
    reads = [body[at : at + size] for at in range(0, len(body), size)]
    assert events_of(reads, format, policy, cancel) == events, "the split changed the events"
    assert event_from_dict(to_dict(events[-1])) == events[-1]


def write_seeds(folder):
    reply = Reply(Thinking("a"), "b", ToolCall("c", "f", {"a": 1}))
    seeds = [
        (p.parent.name, p.read_bytes()) for p in TESTS.glob("quirks/*/*") if p.suffix != ".json"
    ]
    seeds += [(format, reply.body(format)) for format in FORMATS]
    sys.path.insert(0, str(TESTS))
    seeds += importlib.import_module("scenarios").SCENARIOS.values()
    seeds += [(format, body.replace(b"data: ", b"")) for format, body in seeds[::5]]
    for number, (format, body) in enumerate(seeds):
        (folder / str(number)).write_bytes(bytes([CHOICES.index(format), 0, 7]) + body)


def write_dictionary(path):
    source = "".join(
        p.read_text("utf-8") for p in TESTS.parent.glob("llmevents/formats/*/decode.py")
    )
    words = set(re.findall(r'"([a-zA-Z_.]{3,40})"', source) + re.findall(r"    (\w+): ", source))
    tokens = [f'\\"{word}\\"' for word in words] + [f'\\"{word}\\":{{}},' for word in words]
    tokens += ["null", "[]", "data:", "event:", "[DONE]", "\\\\ud83c", "1e999", "<think>"]
    path.write_text("".join(f'"{token}"\n' for token in tokens))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        seeds, words = Path(name, "seeds"), Path(name, "words")
        seeds.mkdir()
        write_seeds(seeds)
        write_dictionary(words)
        atheris.Setup([*sys.argv, f"-dict={words}", "-max_len=4000", str(seeds)], one_input)
        atheris.Fuzz()
