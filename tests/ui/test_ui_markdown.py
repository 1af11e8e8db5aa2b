"""How an answer's Markdown is read, whole, in pieces and in mid-stream."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ui_scenes import HOSTILE, MARKDOWN

from llmevents import TextDelta
from llmevents.testing import Reply
from llmevents.ui import answer
from llmevents.ui.layout import Layout


def blocks_after(events):
    transcript = Layout(prompts=False)
    for event in events:
        transcript.add(event)
    transcript.catch_up()
    return [block for piece in transcript.pieces for block in piece.blocks()]


def whole(text, size=50):
    return blocks_after(Reply(text, delta_size=size).stream())


def growing(text):
    return blocks_after([TextDelta("s", 0, 0.0, 0, text)])


def styled(blocks):
    return [(s.text, *sorted(s.styles)) for block in blocks for s in block.spans]


def meaning(blocks):
    """Each block's place and shape, and each visible character's style, whatever the cuts."""
    found = []
    for b in blocks:
        if not b.continued:
            found.append((b.kind, b.nesting, b.markers, b.level, b.language, b.gap))
        found += b.rows[b.continued :]
        found += [(c, s.styles, s.link, s.token) for s in b.spans for c in s.text if c.strip()]
    return found


def uncut(text):
    return answer._blocks(tuple(text.split("\n")), answer._Start(gap=False), None, None)


def test_every_kind_of_block():
    blocks = whole(MARKDOWN + "\n\n---")
    assert [(b.kind, *b.markers) for b in blocks] == [
        *[("heading",), ("paragraph",), ("paragraph", "1."), ("paragraph", "2.")],
        *[("paragraph", "", "•"), ("code",), ("table",), ("paragraph", ""), ("rule",)],
    ]
    assert (blocks[0].level, blocks[5].language, blocks[7].nesting) == (2, "python", ("quote",))
    assert (blocks[5].spans[0].text, blocks[5].spans[0].token) == ("def", "Keyword")
    assert blocks[6].text == "Way | Minutes\nTram | 12\nBicycle | 19"


@pytest.mark.parametrize(
    "text",
    [
        "Copy ~/notes to ~/backup first.",
        r"Open C:\site\_build\index.html, .\src\__init__.py or \\host\share\.git now.",
        r"So \(n = 2\,000\) and $a_1 * b_2 * c$ and \[x_1 \\ y_1\] here.",
        "The area is 2*w*h.",
        "<b>html</b> [file](file:///etc/hosts) [script](javascript:alert(1)) [near](a.md)",
        "Steps:\n-",
    ],
)
def test_this_stays_as_written(text):
    [block] = whole(text)
    assert block.kind == "paragraph" and styled([block]) == [(text,)] and not block.spans[0].link


def test_bold_next_to_cjk_punctuation():
    assert styled(whole("**提示：**请按**「保存」**键！再**关闭**。")) == [
        *[("提示：", "strong"), ("请按",), ("「保存」", "strong")],
        *[("键！再",), ("关闭", "strong"), ("。",)],
    ]


def test_links_and_control_characters():
    [block] = whole(f"[a](https://a.example) <b@b.example> http://c.example/d. {HOSTILE}")
    links = [span.link for span in block.spans if span.link]
    assert links == ["https://a.example", "mailto:b@b.example", "http://c.example/d"]
    assert block.text.isprintable()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("It is **very import", [("It is ",), ("very import", "strong")]),
        ("It is **very*", [("It is ",), ("very", "strong")]),
        ("It is **", [("It is ",)]),
        ("Not ~~this", [("Not ",), ("this", "strike")]),
        ("Run `a*b", [("Run ",), ("a*b", "code")]),
        ("See [the **docs**](https://exa", [("See the ",), ("docs", "strong")]),
        ("See [the do", [("See the do",)]),
        ("So a[0 and 2**n", [("So a[0 and 2**n",)]),
        ("Steps:\n-", [("Steps:",)]),
        ("Steps:\n\n| a | b |\n|--", [("Steps:",)]),
        ("```\nx\n``", [("x",)]),
        ("A lone **star\n\nNext", [("A lone **star",), ("Next",)]),
    ],
)
def test_text_in_mid_stream_is_tidy(text, shown):
    assert styled(growing(text)) == shown


CODE = (
    "x = 1\n" * 37
    + 'def f():\n    """Use:\n\n    ```python\n    f()\n    ```\n    """\n'
    + "y = 2*w*h\n" * 50
)
LONG = [
    f"```python\n{CODE}```",
    "```js\n" + "let a;\n" * 38 + "/* if\nfor\nwhile\n*/\n" + "let b;\n" * 5 + "```",
    "1. ```python\n" + "".join(f"   {line}\n" for line in CODE.splitlines()) + "   ```\n1. Next",
    "1. one\n" * 90,
    "7. a\n\n   b\n\n" * 30,
    "- a\n" + "  1. b\n     - c\n" * 50 + "- d",
    "> - quoted\n" * 60 + ">\n> end",
    "| a | b |\n|---|--:|\n" + "| `1` | **2** |\n" * 90,
    "a **bold\n2. line** and\n" * 50,
    "- " + "Some **bold words** and `a b` # [a link](https://a.example). " * 200,
    "    indented\n" * 90,
    "```\n" + "x " * 5000 + "\n```",
]


@pytest.mark.parametrize("text", LONG, ids=range(len(LONG)))
def test_cutting_changes_neither_meaning_nor_highlighting(text):
    text = f"Before.\n\n{text}\n\nAfter **all**."
    assert meaning(whole(text)) == meaning(uncut(text))


LINES = ["", "", "text", "- a", "  - b", "1. c", "   more", "> q", "```", "  ```", "    x", "# h"]


@given(st.lists(st.tuples(st.sampled_from([*LINES, "|a|\n|-|"]), st.sampled_from([1, 1, 2, 45]))))
def test_cutting_any_mixture(runs):
    text = "a\n" + "".join(f"{line}\n" * count for line, count in runs) + "z"
    assert meaning(whole(text, 999)) == meaning(uncut(text))


def test_each_part_of_long_code_can_copy_all_of_it():
    code = CODE + "z " * 3000
    blocks = whole(f"```python\n{code}\n```")
    assert len(blocks) > 2 and {block.source() for block in blocks} == {code}
    assert [b.continued for b in blocks][1:] == [b.continues for b in blocks][:-1]


def test_a_docstring_across_a_cut_is_a_string_in_mid_stream_too():
    spans = [span for block in growing(f"```python\n{CODE}") for span in block.spans]
    assert all("String" in span.token for span in spans if "```" in span.text)
    assert {span.token for span in spans if span.text == "y"} == {"Name"}
