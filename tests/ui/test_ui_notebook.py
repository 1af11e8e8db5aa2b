"""The notebook's HTML, without a kernel. `tests/hosts` has the tests that use one."""

import re

from ui_scenes import coding_turn, record, tool_that_prints, tour

from llmevents.testing import Reply
from llmevents.ui.layout import Layout
from llmevents.ui.notebook.outputs import Outputs

TAGS = "div style p pre span small strong em del code a h2 h3 hr blockquote table tr th td"


def play(events, *, every=1):
    """Return the last HTML of each output, and the size of each update."""
    shown, sizes, transcript = {}, [], Layout(prompts=True)

    def display(data, *, raw, display_id, update):
        assert update == (display_id in shown)
        shown[display_id] = data["text/html"]
        sizes.append(len(data["text/html"]))

    outputs = Outputs(transcript, display)
    for number, event in enumerate(events):
        transcript.add(event)
        if number % every == 0:
            outputs.send()
    outputs.send()
    outputs.release()
    assert transcript.pieces == []
    return list(shown.values()), sizes


def test_model_text_stays_text():
    link = record(("<img src=x>", Reply('[a](http://127.0.0.1/"onclick="x) [b](javascript:x)')))
    html = "".join(play([*tour(), *link])[0])
    assert set(re.findall(r"<(\w+)", html)) <= set(TAGS.split())
    assert "&lt;b&gt;html&lt;/b&gt;" in html and "\x1b" not in html
    assert '"onclick' not in "".join(re.findall("<a [^>]*>", html))
    assert 'href="javascript' not in html


def test_updates_on_the_way_do_not_change_the_result():
    events = coding_turn()[0]
    [html], _ = play(events)
    assert [html] == play(events, every=len(events))[0]
    assert html.count('class="le-card"') == 7 and html.count("<details>") == 1
    assert html.count("<div") == html.count("</div>")


def test_long_output_is_bounded():
    [html], sizes = play(tool_that_prints(15_000), every=500)
    assert "lines not kept" in html and "line 14999" in html
    assert len(html) < 200_000 and sorted(sizes)[-2] < 10_000


def test_a_long_answer_is_spread_over_outputs():
    text = "\n\n".join(f"Paragraph {number}. " + "word " * 100 for number in range(200))
    outputs, sizes = play(record(("Hi", Reply(text, delta_size=700))), every=5)
    assert re.findall(r"Paragraph (\d+)", "".join(outputs)) == list(map(str, range(200)))
    assert max(sizes) < 30_000
