"""The text colours that the Tk and Qt views use for each kind of piece."""

from llmevents.ui.pieces import Kind

_ON_LIGHT_AND_DARK: dict[Kind, tuple[str, str]] = {
    "prompt": ("#1d4f9c", "#8ab4f8"),
    "thinking": ("#6e7480", "#9aa0aa"),
    "call": ("#0b6e75", "#5fc9d0"),
    "arguments": ("#0b6e75", "#5fc9d0"),
    "note": ("#6e7480", "#9aa0aa"),
    "warning": ("#9a5b00", "#f0b454"),
    "error": ("#b3261e", "#ff8a80"),
}
BOLD: tuple[Kind, ...] = ("prompt", "call", "warning", "error")


def colours(*, dark: bool) -> dict[Kind, str]:
    """Return each kind's colour for a dark or a light background. "text" has no entry."""
    return {kind: pair[dark] for kind, pair in _ON_LIGHT_AND_DARK.items()}
