"""Marks a request that is being published already, so that the tap lets it pass.

It is one of our own client's, or one that the tap has met in an outer HTTP library.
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
