"""Marks a request whose events are being published already, so that the tap does not repeat them.

Such a request is made by one of our own clients, or the tap has seen it in an outer HTTP library.
"""

import contextvars

_sending: contextvars.ContextVar["Publishing | None"] = contextvars.ContextVar(
    "publishing", default=None
)


class Publishing:
    """The block in which such a request is sent. A task that outlives it is no longer marked."""

    def __enter__(self) -> None:
        self.is_open = True
        _sending.set(self)

    def __exit__(self, *exc_info: object) -> None:
        self.is_open = False


def is_published() -> bool:
    return bool((block := _sending.get()) and block.is_open)
