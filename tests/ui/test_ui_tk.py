"""What the Tk view draws and what the mouse does in it, in real Tk."""

import pytest
from ui_scenes import coding_turn, tool_that_prints
from ui_toolkits import TkWindow, require, virtual_display

from llmevents.testing import Fault, Reply
from llmevents.ui import palette


class Window(TkWindow):
    def answer(self, markdown):
        self.show(*Reply(markdown, delta_size=200).stream())

    def index(self, words):
        return self.view.text.search(words, "1.0")

    def look(self, words, option):
        """The value of a tag option at `words`, from the tag that has the highest priority."""
        text = self.view.text
        values = [str(text.tag_cget(tag, option)) for tag in text.tag_names(self.index(words))]
        return next(filter(None, reversed(values)), None)

    def mouse(self, words, *sequences):
        self.view.text.see(self.index(words))
        self.spin()
        x, y, _, height = self.view.text.bbox(self.index(words))
        for sequence in sequences:
            self.view.text.event_generate(sequence, x=x + 2, y=y + height // 2)

    def click(self, words):
        self.mouse(words, "<Button-1>", "<ButtonRelease-1>")
        self.settle()

    def overlays(self, kind):
        self.spin()
        return [w for w in self.view.text.place_slaves() if w.winfo_class() == kind]


# Xlib ends the process if a display that Tk has used goes away, so it lasts for the session.
@pytest.fixture(scope="session")
def display():
    with virtual_display():
        yield


@pytest.fixture
def window(display, llm_server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "fake-api-key")
    window = Window(llm_server.url)
    yield window
    window.close()


def test_cards_differ_by_state_and_a_sub_agent_is_nested(window):
    window.show(*coding_turn()[0])
    assert len({window.look(mark, "foreground") for mark in "✓✗⊘"}) == 3
    margins = [int(window.look(words, "lmargin2")) for words in ("task:", "command: grep")]
    assert 0 < margins[0] < margins[1]
    window.view.text.yview(window.index("command: grep"))
    window.until(lambda: len({bar.winfo_x() for bar in window.overlays("Frame")}) == 2)
    window.view.clear()
    assert not window.overlays("Frame")


def test_a_click_opens_a_fold_in_place_and_another_closes_it(window):
    window.show(*tool_that_prints(300))
    folded = window.text()
    window.click("more lines")
    assert all(f"line {number}\n" in window.text() for number in range(300))
    assert window.position() == "1.0"
    window.click("Show less")
    assert window.text() == folded


def test_the_readers_line_stays_when_a_card_above_it_grows(window):
    events = tool_that_prints(8)
    window.show(*events[:3])
    window.answer("".join(f"Paragraph {number}.\n\n" for number in range(80)))
    window.view.text.yview(window.index("Paragraph 9."))
    window.show(*events[3:])
    assert window.position() == window.index("Paragraph 9.")


def test_a_loaded_history_is_not_repeated(window, llm_server):
    window.answer("Replaced.")
    window.view.load([{"role": "user", "content": "Earlier"}, Reply("Saved.").stream().run()])
    window.until_shown("You: Earlier Saved.")
    with pytest.raises(ValueError, match="Message"):
        window.view.load(["text"])
    llm_server.add("New.")
    window.say("Later")
    window.until_shown("New.")
    assert window.text().split() == ["You:", "Earlier", "Saved.", "You:", "Later", "New."]


def test_something_moves_while_the_model_is_silent(window, llm_server):
    llm_server.add(Reply("Late.", fault=Fault.stall_before_headers()))
    window.say("Hi")
    window.until_shown("●··")
    window.until_shown("·●·")
    window.stop()
    window.until_shown("Stopped")
    assert "●" not in window.text()


def test_copy_takes_all_of_its_own_code(window):
    code = "\n".join(f"x{number} = '😀 [exit] $y'" for number in range(100))
    window.answer(f"```python\n{code}\n```\n\n```\nother\n```")
    assert window.text().count("Copy") == 2
    window.click("Copy")
    assert window.app.clipboard_get() == code


def test_code_is_highlighted(window):
    require("pygments")
    window.answer("```python\nreturn 1\n```")
    assert window.look("return", "foreground") == palette.token_colour("Keyword", dark=False)


def test_a_link_shows_its_address_and_opens_only_on_a_click(window):
    opened = []
    window.view.open_link = opened.append
    window.answer("😀 [one](http://127.0.0.1/1) [two](http://127.0.0.1/2) [three](file:///x)")
    window.mouse("two", "<Motion>")
    assert [hint["text"] for hint in window.overlays("Label")] == ["http://127.0.0.1/2"]
    assert not opened
    window.click("two")
    window.click("three")
    assert opened == ["http://127.0.0.1/2"] and not window.overlays("Label")


def test_headings_differ_by_level(window):
    window.answer("# One\n## Two\n### Three\nBody")
    words = ("One", "Two", "Three", "Body")
    heights = [window.view.text.bbox(window.index(word))[3] for word in words]
    assert heights == sorted(set(heights), reverse=True)


def test_a_table_lines_up_and_wraps_again_when_resized(window):
    text = window.view.text
    window.answer(f"| Way | Cost |\n|---|---|\n| **Bicycle** | first {'word ' * 40}|")
    assert text.bbox(window.index("Cost"))[0] == text.bbox(window.index("first"))[0]
    wide, tags = window.text(), len(text.tag_names())
    window.app.geometry("320x500")
    window.until(lambda: window.text().count("\n") > wide.count("\n"))
    assert window.text().split() == wide.split() and len(text.tag_names()) == tags
    assert text.count("1.0", "end", "update", "displaylines") == window.text().count("\n") + 1


@pytest.mark.parametrize("how", ["widget", "palette", "theme"])
def test_it_follows_a_change_of_palette_and_keeps_the_applications_styles(window, how):
    from tkinter import ttk

    change = {
        "widget": lambda colour: window.view.text.configure(background=colour),
        "palette": window.app.tk_setPalette,
        "theme": lambda colour: ttk.Style(window.app).configure(".", background=colour),
    }[how]
    window.view.text.tag_configure("call", foreground="orange")
    window.show(*tool_that_prints(1))
    for dark, colour in ((True, "#202020"), (False, "#ffffff")):
        change(colour)
        window.until(lambda dark=dark: window.look("line 0", "foreground") == palette.DIM[dark])
        assert (sum(window.app.winfo_rgb(window.view.text["foreground"])) > 0x18000) == dark
        assert window.look("build", "foreground") == "orange"


FENCE = 'def area(w, h):\n    """Use:\n\n    ```python\n    area(1, 2)\n    ```\n    """\n\n2*w*h'


@pytest.mark.parametrize(
    ("markdown", "shown"),
    [
        (f"```python\n{FENCE}\n```\n\nThat is **all**.", f"{FENCE}\n\n\nThat is all."),
        ("**提示：**请先保存文件。", "提示：请先保存文件。"),
        ("Copy ~/notes to ~/backup first.", None),
        (r"Open C:\site\_build\index.html now.", None),
        (r"So \(n = 2\,000\) here.", None),
        ('[exit] $argv {open "quote %W', None),
    ],
)
def test_text_keeps_its_meaning(window, markdown, shown):
    window.answer(markdown)
    assert (shown or markdown) in window.text()
