"""The Markdown parser of all views: CommonMark, adjusted to what models write.

HTML, images and link definitions stay text. Paths and mathematics keep their backslashes. With
`env["growing"]`, the parser reads inline text that has not all arrived: a span that is still open
gets its style at once, and its punctuation is hidden.
"""

import re
import unicodedata

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, lheading, table
from markdown_it.rules_inline import StateInline, emphasis, link

MAX_NESTING = 40  # The parser drops anything that is nested deeper.

_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
_MATHEMATICS = re.compile(
    r"\\\(.+?\\\)|\\\[.+?\\\]|\$\$.+?\$\$"
    r"|\$(?=[^\s$])(?=[^$\n]*[\\^_])(?:(?!\*\*)[^$`\n])+(?<=\S)\$(?!\w)",
    re.DOTALL,
)
_PATH_SO_FAR = re.compile(r"(?:\b[A-Za-z]:|%\w+%|\\[^\W_]|(?<![\w.])[.~]{1,2}(?=\\|$))\S*$")
_PATH_STEP = re.compile(r"\\(?:_+|\\|\*(?!\*))?")
_SHARE = re.compile(r"\\\\(?=[\w?.])")
_ESCAPABLE = frozenset("\\`*_[]()#+-.!<>|~$&\n")
_HALF_LINK = re.compile(r"\[([^\[\]\n]*)(?:\](?:\([^\s)]*)?)?\Z")
_LABEL = re.compile(r"\[(?:[^\[\]]|\[[^\[\]]*\])*\]\(")
_MAX_COLUMNS = 64  # The parser fills every row up to this width, so a wider table stays text.
_WORD_START, _WORD_END = re.compile(r"\S{0,200}\Z"), re.compile(r"\S{0,200}")
_GLOB = re.compile(
    r"(?<![*\w])\*\.\w|[_-]\*\.\w|/\*+/|/\*(?!\*)|\*\*/\*|\*\*/.*/\*\*|(?<![*\w])\*/"
    r"|\A\W?\*\*/[\w.-]+\W?\Z|\A[^*]+\w/\*\*\W?\Z|\A\W?\*\w+\*\.[a-z]"
)
_NAME_WITH_UNDERSCORES = re.compile(r"(?<![^\W_])__\w+__|[/.]_+\w|\w_+(?:/|\.\w)")
_BACKTICKS = re.compile(r"`+")


def _note_start(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Record where each block starts within its line, which tokens do not say."""
    start = state.bMarks[line] + state.tShift[line]
    state.env["margins"][line, state.level] = state.src[state.src.rfind("\n", 0, start) + 1 : start]
    return False


def _underlined_heading(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Require an underline of three characters, because a single "-" starts a list item."""
    count, parent = len(state.tokens), state.parentType
    if not lheading(state, line, end, silent):
        return False
    last = state.line - 1
    if len(state.src[state.bMarks[last] : state.eMarks[last]].strip()) >= 3:
        return True
    del state.tokens[count:]
    state.line, state.parentType = line, parent
    return False


def _table(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    is_narrow = state.src.count("|", state.bMarks[line], state.eMarks[line]) <= _MAX_COLUMNS + 1
    return is_narrow and table(state, line, end, silent)


def _is_in_a_name(source: str, start: int, end: int) -> bool:
    """Whether these asterisks or underscores are part of a glob, a path or a name."""
    head = _WORD_START.search(source, max(0, start - 200), start)
    tail = _WORD_END.match(source, end)
    assert head and tail
    word = head[0] + source[start:end] + tail[0]
    if source[start] == "_":
        return bool(_NAME_WITH_UNDERSCORES.search(word))
    if "**/**" in word.strip("*"):  # These are two bold words.
        return False
    is_at_edge = not (head[0].strip("(\"'") and tail[0].strip(")\"'.,:;"))
    is_bold = end - start == 2 and is_at_edge and "/" not in head[0][-1:] + tail[0][:1]
    return not is_bold and bool(_GLOB.search(word))


def _as_written(state: StateInline, silent: bool) -> bool:
    """Keep mathematics, and any backslash that was not meant as an escape."""
    source, at, end = state.src, state.pos, state.posMax
    if source[at] not in "\\$":
        return False
    found = _MATHEMATICS.match(source, at, end) or _SHARE.match(source, at, end)
    if not found and source[at] == "\\":
        in_path = _PATH_SO_FAR.search(source[max(0, at - 200) : at])
        if in_path or source[at + 1 : at + 2] not in _ESCAPABLE:
            found = _PATH_STEP.match(source, at, end)
    if not found:
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) in "WF"


def _is_plain(character: str) -> bool:
    return character.isascii() and character.isalnum()


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Read asterisks next to Chinese and Japanese as emphasis, and those in `2*w*h` as text."""
    start, count = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1] if start else " ", state.src[state.pos :][:1] or " "
    if _is_in_a_name(state.src, start, state.pos):
        del state.delimiters[count:]
    for delimiter in state.delimiters[count:] if state.src[start] == "*" else ():
        if _is_wide(before) or _is_wide(after):
            delimiter.open |= after.isalnum() or (before.isalnum() and not after.isspace())
            delimiter.close |= before.isalnum() or (after.isalnum() and not before.isspace())
        elif delimiter.length == 1 and _is_plain(before) and _is_plain(after):
            delimiter.open = delimiter.close = False
    return True


def _unfinished(state: StateInline, silent: bool) -> bool:
    """Read code or a link whose end has not arrived."""
    source, at = state.src, state.pos
    if silent or not state.env.get("growing") or state.posMax < len(source):
        return False
    if ticks := _BACKTICKS.match(source, at):
        if ticks[0] in _BACKTICKS.findall(source, ticks.end()):
            return False
        state.push("code_inline", "code", 0).content = source[ticks.end() :].rstrip("`")
    elif (half := _HALF_LINK.match(source, at)) and not (at and _is_plain(source[at - 1])):
        state.pos, state.posMax = half.span(1)
        state.md.inline.tokenize(state)
        state.posMax = len(source)
    else:
        return False
    state.pos = len(source)
    return True


def _link(state: StateInline, silent: bool) -> bool:
    """Look for a label first, because the parser's own search is slow among many brackets."""
    return bool(_LABEL.match(state.src, state.pos, state.posMax)) and link(state, silent)


def _open_styles(state: StateInline) -> None:
    """Turn each opening delimiter that has no partner yet into the start of its style."""
    for delimiter in state.delimiters if state.env.get("growing") else ():
        token = state.tokens[delimiter.token]
        earlier = state.tokens[delimiter.token - 1] if delimiter.token else None
        before = earlier.content[-1:] if earlier and earlier.type == "text" else ""
        unpaired = delimiter.open and delimiter.end < 0 and token.type == "text" and token.content
        # In `2**n`, the first asterisk follows a digit and the second follows the first.
        if unpaired and not (_is_plain(before) or before == "*"):
            style = "s" if token.content == "~~" else "strong" if delimiter.length > 1 else "em"
            token.type, token.content = f"{style}_open", ""


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802
        return bool(_ADDRESS.match(url))


PARSER = _Parser("commonmark", {"html": False, "maxNesting": MAX_NESTING})
# With "reference" enabled, a link's definition would vanish if the link were in another piece.
PARSER.enable(["strikethrough", "table"]).disable(["image", "reference"])
PARSER.block.ruler.before("table", "note_start", _note_start)
PARSER.block.ruler.at("table", _table, {"alt": ["paragraph", "reference"]})
PARSER.block.ruler.at("lheading", _underlined_heading)
PARSER.inline.ruler.before("escape", "as_written", _as_written)
PARSER.inline.ruler.before("backticks", "unfinished", _unfinished)
PARSER.inline.ruler.at("emphasis", _emphasis)
PARSER.inline.ruler.at("link", _link)
PARSER.inline.ruler2.after("emphasis", "open_styles", _open_styles)
