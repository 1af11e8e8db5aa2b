"""`Speech`: sentences that can be read aloud."""

import html
import re

from llmevents.transforms.sentences import Sentences
from llmevents.transforms.text import Transform

_FENCE = re.compile(r"[\s>]*(?:[-*+] |\d+[.)] )?(`{3,}(?=[^`]*$)|~{3,})")
_LINE_MARKUP = re.compile(r"\A\s*(?:>\s*|#{1,6}\s+|[-*+•]\s+(?:\[[ xX]\]\s+)?)*")
_CODE = re.compile(r"`+([^`]*)(`+|\Z)")
_SAYABLE_CODE = re.compile(r"[\w ./*-]{1,40}")
_INDENTED_CODE = re.compile(r"(?:    |\t)(?!\s*(?:[-*+]|\d+[.)]) )")
_SPACING = re.compile(
    r"<br ?/?>|\$\$[^$]*\$\$|\x1b\[[0-?]*[@-~]|[\x00-\x08\x0e-\x1f\x7f-\x9f]", re.IGNORECASE
)
_TAGS = "a|b|i|u|p|em|strong|code|kbd|su[bp]|span|div|img|details|summary|[ou]l|li|h[1-6r]"
_LEFT_OUT = re.compile(
    r"(?<=\])\([^\s()]*(?:\([^\s()]*\)[^\s()]*)?(?: \"[^\"]*\")?\)"  # A link's address.
    r"|\(?<?(?ai:\b[a-z]{2,10}://|\bwww\.)[!-;=?-~]*(?<![.,;:!?])>?"
    rf"|</?(?:{_TAGS})(?: [\w-]+=[^<>]{{0,200}})?/?>"
    r"|\[\^?\d+\]|!(?=\[)|[\[\]]|~~|\\(?=\W)"
    r"|(?<![\w*])\*+(?=[^\s*])|(?<=[^\s*])\*+(?![\w*])|\*\*+|(?<!\w)_+|(?<!_)_++(?!\w)"
)


class Speech(Transform):
    """As `Sentences`, without Markdown's marks, blocks of code, or addresses.

    A link keeps its label. Code within a line is kept only if it is a few plain words.
    """

    spans_blocks = True

    def __init__(self) -> None:
        self._sentences = Sentences()
        self._fence = ""  # This is the fence that has opened the code which is being left out.
        self._begins_line = True
        self._is_indented = False
        self._is_in_code = False  # A sentence has ended inside a line's code.

    def feed(self, text: str) -> list[str]:
        return list(filter(None, map(self._spoken, self._sentences.feed(text))))

    def flush(self) -> str:
        return self._spoken(self._sentences.flush())

    def flush_cut_off(self) -> str:
        return self._spoken(self._sentences.flush_cut_off())

    def _spoken(self, text: str) -> str:
        # Blank lines stay with the sentence that follows them.
        begins_line = self._begins_line or "\n" in text[: len(text) - len(text.lstrip())]
        self._begins_line = text.endswith("\n")
        if begins_line and (fence := _FENCE.match(text)):
            is_end = self._fence and fence[1].startswith(self._fence)
            self._fence = "" if is_end else self._fence or fence[1]
            return ""
        if self._fence:
            return ""
        if begins_line:
            line = text.rstrip().rpartition("\n")[2]
            follows_blank = "\n" in text[: len(text) - len(text.lstrip())]
            self._is_indented = (self._is_indented or follows_blank) and bool(
                _INDENTED_CODE.match(line)
            )
        if self._is_indented:
            return ""
        if not self._is_in_code and text.count("`") == 1:
            text = text.replace(" ` ", " ")  # This one opens no code.
        if self._is_in_code and not begins_line:
            text = "`(" + text
        self._is_in_code = text.count("`") % 2 == 1
        text = _CODE.sub(
            lambda code: code[1] if code[2] and _SAYABLE_CODE.fullmatch(code[1]) else "", text
        )
        if begins_line:
            text = _LINE_MARKUP.sub("", text)
        text = _SPACING.sub(" ", html.unescape(_LEFT_OUT.sub("", _SPACING.sub(" ", text)))).replace(
            "_", " "
        )
        text = ", ".join(filter(None, (" ".join(cell.split()) for cell in text.split("|"))))
        text = re.sub(r" (?=[.,;:!?](?: |$))", "", text)
        return f"{text} " if any(map(str.isalnum, text)) else ""
