"""The hook for thread pools, so that the work which a run submits belongs to that run."""

import importlib
from typing import Any

from llmevents.runtime.blocks import in_this_block
from llmevents.tap.patches import Method, patch

_SUBMITTERS = (
    "apply_async",
    "map",
    "map_async",
    "starmap",
    "starmap_async",
    "imap",
    "imap_unordered",
)


def install(library: str) -> None:
    module = importlib.import_module(library)
    if hasattr(module, "ThreadPoolExecutor"):
        patch(module.ThreadPoolExecutor, "submit", _wrap)
        return
    for name in _SUBMITTERS:
        patch(module.ThreadPool, name, _wrap)


def _wrap(submit: Method) -> Method:
    def tapped(pool: Any, /, *args: Any, **options: Any) -> Any:
        return submit(pool, *map(in_this_block, args[:1]), *args[1:], **options)

    return tapped
