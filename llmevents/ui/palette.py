"""The colours that all views use, for a light and for a dark background."""

from llmevents.ui.pieces import Kind, Piece

_GREY, _TEAL = ("#656b76", "#9aa0aa"), ("#0b6e75", "#5fc9d0")
_BLUE, _GREEN = ("#1d4f9c", "#8ab4f8"), ("#1a7f37", "#6fd087")
_AMBER, _RED = ("#9a5b00", "#f0b454"), ("#b3261e", "#ff8a80")
_PURPLE = ("#7a3ec8", "#d2a8ff")

_KINDS: dict[Kind, tuple[str, str]] = {
    "prompt": _BLUE,
    "thinking": _GREY,
    "call": _TEAL,
    "arguments": _TEAL,
    "output": _GREY,
    "fold": _BLUE,
    "waiting": _GREY,
    "note": _GREY,
    "warning": _AMBER,
    "error": _RED,
}
_STATES = {
    "ok": _GREEN,
    "error": _RED,
    "denied": _AMBER,
    "cancelled": _AMBER,
    "unknown": _AMBER,
    "asking": _AMBER,
    "running": _BLUE,
}
_TOKENS = {
    "Comment": _GREY,
    "Keyword": _PURPLE,
    "Operator.Word": _PURPLE,
    "Literal.String": _GREEN,
    "Literal.Number": _AMBER,
    "Name.Builtin": _TEAL,
    "Name.Attribute": _TEAL,
    "Name.Class": _BLUE,
    "Name.Function": _BLUE,
    "Name.Tag": _BLUE,
    "Name.Decorator": _AMBER,
    "Generic.Inserted": _GREEN,
    "Generic.Deleted": _RED,
    "Generic.Heading": _BLUE,
    "Generic.Subheading": _BLUE,
    "Generic.Prompt": _GREY,
    "Terminal.Grey": _GREY,
    "Terminal.Red": _RED,
    "Terminal.Green": _GREEN,
    "Terminal.Yellow": _AMBER,
    "Terminal.Blue": _BLUE,
    "Terminal.Magenta": _PURPLE,
    "Terminal.Cyan": _TEAL,
}

BOLD: tuple[Kind, ...] = ("prompt", "warning", "error")
MONOSPACE: tuple[Kind, ...] = ("arguments", "output", "result")
# Index each of these with `dark`. `SHADE` is behind code, and `LINE` is for bars and borders.
SHADE = ("#f0f2f5", "#262a31")
LINE = ("#a3aab6", "#565d69")
LINK = _BLUE
DIM = _GREY
CODE = _TEAL
# A terminal whose background is not known gets its own colours in place of the dark ones.
TERMINAL = {
    _GREY[1]: "dim",
    _TEAL[1]: "cyan",
    _BLUE[1]: "bright_blue",
    _GREEN[1]: "green",
    _AMBER[1]: "yellow",
    _RED[1]: "red",
    _PURPLE[1]: "magenta",
}


def colour(piece: Piece, *, dark: bool) -> str | None:
    """Return the colour of a piece's text, or `None` for the toolkit's own."""
    by_state = piece.kind == "call" or (piece.kind == "result" and piece.state != "ok")
    pair = _STATES.get(piece.state, _GREY) if by_state else _KINDS.get(piece.kind)
    return pair[dark] if pair else None


def token_colour(token: str, *, dark: bool) -> str | None:
    """Return the colour of a span's `token`, or `None` for the toolkit's own."""
    while token and token not in _TOKENS:
        token = token.rpartition(".")[0]
    return _TOKENS[token][dark] if token else None
