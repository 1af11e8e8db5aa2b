"""Text that can be spoken, and a speaker that Stop silences."""

import queue
import threading

import pytest
from helpers import WAIT

from llmevents import Run, ToolCall
from llmevents.subscribers import Speaker
from llmevents.testing import Fault, Reply
from llmevents.transforms import Speech

ANSWER = """## The **fix**

Call `retry_delay` as `f(x). g(y)` does. See [the guide](https://a.example/b_(c)) or www.a.example.

```python
print("Not this. Nor this.")
```

- 2 * 3 is _six_ &amp; more[1].

| Day | Rain |
|---|---|
| Monday | 3 mm |
"""


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_only_the_words_are_left(size):
    said, stream = [], Reply(ANSWER, delta_size=size).stream()
    stream.subscribe(
        lambda e: e.type == "text_delta" and said.append(e.delta.strip()), through=[Speech()]
    )
    stream.run()
    assert said == [
        "The fix",
        "Call retry delay as",
        "does.",
        "See the guide or.",
        "2 * 3 is six & more.",
        "Day, Rain",
        "Monday, 3 mm",
    ]


def test_stop_drops_the_sentences_that_wait(bus):
    said, interrupted = queue.Queue(), threading.Event()
    bus.subscribe(
        Speaker(lambda text: (said.put(text), interrupted.wait(WAIT)), interrupt=interrupted.set)
    )
    with Run(bus=bus) as run, run.tool(ToolCall("c", "f")):
        Reply("A sub-agent. It is silent.").stream().run()
    stream = (
        Reply("One. Two. Three. Four", fault=Fault.stall(), delta_size=99).stream(bus=bus).start()
    )
    assert said.get(timeout=WAIT) == "One."
    stream.cancel()
    assert interrupted.wait(WAIT)
    Reply("Next.").stream(bus=bus).run()
    assert said.get(timeout=WAIT) == "Next."


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("The ` key is left. Press it.", "The key is left. Press it."),
        ("If a<b and c>d, <b>stop</b>.", "If a<b and c>d, stop."),
        ("见HTTPS://a.example/x，然后登录。", "见，然后登录。"),  # noqa: RUF001
        ("Run this:\n\n    rm -rf build\n    ls\n\nDone.", "Run this: Done."),
        ("AT&amp;T<br>next \x1b[1m$$a^b$$", "AT&T next"),
        ("Edit `shop/main.py`.", "Edit shop/main.py."),
    ],
)
def test_words_are_kept_and_the_rest_is_not(text, spoken):
    speech = Speech()
    assert "".join([*speech.feed(text), speech.flush()]).strip() == spoken
