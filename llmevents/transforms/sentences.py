"""`Sentences`: one sentence a delta."""

import functools
import re
from typing import Any

from llmevents.transforms.text import Transform

_CLOSERS = "\"'”’»)\\]*_」』）】"
# Unicode says which characters end a sentence. Scripts with wide ones put no space after them.
_WIDE = r"[\p{Sentence_Terminal}&&[\p{ea=W}\p{ea=F}\p{ea=H}]]"
_STOP = rf"[[\p{{Sentence_Terminal}}…]--{_WIDE}]"
_BOUNDARY = (
    rf"(?P<stop>{_STOP}{{1,9}})[{_CLOSERS}]{{0,9}}\s"
    rf"|(?P<wide>(?!(?<=\d)\uff0e){_WIDE}{{1,9}}[{_CLOSERS}]{{0,9}})|\n"
)
# A full stop is left out, since it may be that of an abbreviation, a number or an address.
_CERTAIN_END = rf"[\p{{Sentence_Terminal}}--[.\uff0e]][{_CLOSERS}]*\s*\Z"
_WORD_BEFORE = re.compile(r"(\w+(?:\.\w+)*)$")
# These are followed by a name or a noun, so they never end a sentence.
_TITLES = re.compile(
    r"mrs?|ms|dr|prof|[sj]r|[sm]t|rev|gen|col|capt|lt|sgt|vs|cf|mme|excl|incl|esp", re.I
)
# These end a sentence only if a capital letter follows.
_ABBREVIATIONS = re.compile(
    r"etc|[ap]\.m|inc|ltd|co|corp|nos?|fig|vol|pp?|al|approx|est|dept|ave|min|max"
    r"|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec",
    re.I,
)
# This matches an initial, and the likes of "U.S" and "e.g". None of them ends a sentence.
_INITIALS = re.compile(r"[A-HJ-Z]|(?:[A-Za-z]{1,2}\.)+[A-Za-z]")
_OPENERS, _WIDE_CLOSERS = "「『（【“", "」』）】”"
_TAIL = 64  # A boundary, and the word before it, are within this many characters.


@functools.cache
def _compiled(pattern: str) -> Any:
    import regex  # It is slow to import, and `re` does not know Unicode's properties.

    return regex.compile(pattern, regex.VERSION1)


class Sentences(Transform):
    """Delivers the answer one sentence a delta, each as soon as it is known to have ended.

    It knows common abbreviations, initials, decimals, numbered lists and every script's sentence
    ends. A line break ends a sentence too, but a citation does not. If the answer is cut off, its
    unfinished sentence is dropped, since half a sentence can say the opposite of the whole.
    """

    spans_blocks = True

    def __init__(self) -> None:
        self._head: list[str] = []  # This part of a long sentence is not searched again.
        self._text = ""
        self._searched = 0  # No boundary in `_text` ends before this.

    def feed(self, text: str) -> list[str]:
        text, start = self._text + text, 0
        sentences: list[str] = []
        for found in _compiled(_BOUNDARY).finditer(text):
            if found.end() < self._searched:
                continue
            ends = self._ends_sentence(
                found, text[max(start, found.start() - _TAIL) : found.start()]
            )
            if ends is None:
                self._text, self._searched = text[start:], found.end() - start
                return sentences
            if ends:
                sentences.append("".join(self._head) + text[start : found.end()])
                self._head, start = [], found.end()
        keep = max(start, len(text) - 2 * _TAIL)
        self._head += [text[start:keep]] if keep > start else []
        self._text, self._searched = text[keep:], len(text) - keep + 1
        return sentences

    def flush(self) -> str:
        return "".join(self._head) + self._text

    def flush_cut_off(self) -> str:
        return self.flush() if _compiled(_CERTAIN_END).search(self._text) else ""

    def _ends_sentence(self, found: re.Match[str], before: str) -> bool | None:
        """Return `None` if more text is needed to tell. `before` is the text before `found`."""
        if found["wide"]:
            said = before + found[0]
            in_quote = sum(map(said.count, _OPENERS)) > sum(map(said.count, _WIDE_CLOSERS))
            if found.end() == len(found.string) and (in_quote or found[0][-1] in "！？"):
                return None
            return True
        if not found["stop"] or found[0].endswith("\n"):
            return bool(before.strip() or self._head or found["stop"])
        word = match[1] if (match := _WORD_BEFORE.search(before)) else ""
        is_plain = len(found[0]) == 2 and found["stop"] != "…"
        if found["stop"] == "." and is_plain:
            is_list_number = word.isdigit() and before.strip(" \t\n#*") == word
            # A dot that stands alone may be a folder, as in "rm -r . only".
            if not (_ABBREVIATIONS.fullmatch(word) or before[-1:].isspace()):
                return not (_TITLES.fullmatch(word) or _INITIALS.fullmatch(word) or is_list_number)
        elif is_plain:
            return True
        # After an abbreviation, an ellipsis or a quotation, the sentence may go on.
        rest = found.string[found.end() : found.end() + _TAIL]
        if not rest.strip() and len(rest) < _TAIL:
            return None
        letter = rest.lstrip()[:1]
        return not (letter.islower() or letter.isdigit())
