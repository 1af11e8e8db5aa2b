"""Splits code into Pygments tokens, also when it is spread over several pieces."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator
from typing import Any

import attrs

from llmevents.ui.pieces import MAX_CHARACTERS, Page, Piece, Span, Spans

# Each pair is some text and the name of its token. The garbage collector stops tracking tuples that
# hold only strings, so a long conversation does not slow it.
Tokens = tuple[tuple[str, str], ...]

_FENCE = re.compile(r"(?:```|~~~)[ \t]*([^\s`~]+)")
_prepared: set[str] = set()


@functools.cache
def _languages() -> frozenset[str]:
    from pygments.lexers import get_all_lexers

    return frozenset(name for _, names, *_ in get_all_lexers(plugins=False) for name in names)


@functools.cache
def _lexer(language: str) -> Any:
    from pygments.lexers import get_lexer_by_name

    return get_lexer_by_name(language, stripnl=False)


def load_pygments() -> None:
    """Import Pygments and build the most common lexer, which would stall the first answer."""
    if "python" in _languages():
        _lexer("python")


def prepare_lexers(markdown: str) -> Iterator[None]:
    """Build the lexers that `markdown` names on another thread, and yield until they are ready.

    Building one can take 100 ms, which is too long for a toolkit's thread.
    """
    for language in {name.lower() for name in _FENCE.findall(markdown)} - _prepared:
        if language in _languages():
            _prepared.add(language)
            builder = threading.Thread(target=_lexer, args=(language,), daemon=True)
            # If no thread can start, as at exit, the lexer is built when it is first used.
            with contextlib.suppress(RuntimeError):
                builder.start()
            while builder.is_alive():
                yield
                builder.join(0.005)


def _lex(code: str, language: str) -> Iterator[tuple[str, str]]:
    """Yield tokens whose texts join to exactly `code`, even if the lexer drops or adds some."""
    done = 0
    # Given a name that is not built in, Pygments would search every installed package.
    if language.lower() in _languages():
        for _, token, text in _lexer(language.lower()).get_tokens_unprocessed(code + "\n"):
            text = text[: len(code) - done]
            if not code.startswith(text, done):
                break
            if text:
                done += len(text)
                yield text, ".".join(token)
    if done < len(code):
        yield code[done:], ""


def _split(tokens: Iterator[tuple[str, str]], lengths: list[int]) -> Iterator[Tokens]:
    """Yield the tokens of consecutive stretches of text that have these lengths."""
    text = name = ""
    for length in lengths:
        taken = []
        while length:
            if not text:
                text, name = next(tokens)
            taken.append((text[:length], name))
            text, length = text[length:], max(length - len(text), 0)
        yield tuple(taken)


def spans_from(tokens: Tokens) -> Spans:
    """Return the spans to draw, without the newline that ends the last line."""
    if tokens:
        tokens = (*tokens[:-1], (tokens[-1][0].removesuffix("\n"), tokens[-1][1]))
    return tuple(Span(text, token=name) for text, name in tokens if text)


@attrs.define
class Stretch:
    """The part of a listing that one piece shows."""

    piece: Piece
    text: str
    tokens: Tokens


class Listing:
    """One block of code, which may be cut into stretches as it grows.

    A lexer cannot be paused, and later text can change how it reads earlier text. So each stretch
    is first read after a little of what precedes it, and `settle` reads the whole at the end.
    """

    def __init__(self, language: str) -> None:
        self.rest = ""  # This is the text after the last stretch.
        self._language = language
        self._stretches: list[Stretch] = []
        # This is the text since the last line break outside a string or comment.
        self._context = ""

    def source(self) -> str:
        return ("".join(s.text for s in self._stretches) + self.rest).removesuffix("\n")

    def tokens(self, text: str) -> Tokens:
        """Return the tokens of `text`, which follows the last stretch."""
        lexed = _lex(self._context + text, self._language)
        return list(_split(lexed, [len(self._context), len(text)]))[1]

    def add(self, piece: Piece, text: str) -> Stretch:
        self._stretches.append(stretch := Stretch(piece, text, self.tokens(text)))
        self.rest = ""
        for part, name in stretch.tokens:
            if "\n" in part and not name.startswith(("Literal.String", "Comment.Multiline")):
                self._context = part.rpartition("\n")[2]
            else:
                self._context += part
        if len(self._context) > MAX_CHARACTERS:
            self._context = self._context[:200].partition("\n")[0] + "\n"
        return stretch

    def settle(self, page: Page) -> Iterator[None]:
        """Correct the stretches and make their pieces final, yielding after each."""
        lexed = _lex("".join(stretch.text for stretch in self._stretches), self._language)
        exact = _split(lexed, [len(stretch.text) for stretch in self._stretches])
        for stretch, tokens in zip(self._stretches, exact, strict=True):
            if tokens != stretch.tokens:
                stretch.tokens = tokens
                page.changed(stretch.piece)
            stretch.piece.final = True
            yield
