"""Which run or tool run a new stream or run belongs to.

A context variable names the innermost `with Run()` or `with run.tool()` block, and what is made
there is its child. One lock is held while a child is being made, and while a block closes. So a
child either has been adopted before its parent looks for the last time, or finds the parent closed
and looks further up.
"""

import contextlib
from collections.abc import Mapping
from types import EllipsisType
from typing import Any

from llmevents.runtime.blocks import BlockScope, block_in_context, family_lock
from llmevents.values.errors import ConfigTypeError
from llmevents.values.jsonvalue import plain_copy


class HasChildren:
    """The base of `Run` and `ToolRun`, which users pass as `parent=`.

    `_scope` is private because users must not depend on it. Only this module reads it for others.
    """

    _scope: BlockScope


GivenParent = HasChildren | EllipsisType | None


def current_parent() -> BlockScope | None:
    """The innermost block that is open here."""
    block = block_in_context()
    return block and block.open_outer()


def parent_for(given: GivenParent) -> BlockScope | None:
    """Return the block that a `parent=` argument names. The default, `...`, is the current one."""
    if given is ...:
        return current_parent()
    if given is None:
        return None
    if not isinstance(given, HasChildren):
        raise ConfigTypeError(f"parent= is a Run, a tool run or None, not {type(given).__name__}")
    block = given._scope  # noqa: SLF001
    if block.state == "new":
        raise RuntimeError("the parent has not begun: enter its `with` block first")
    return block.open_ancestor()


def adoption_lock(wanted: BlockScope | None) -> contextlib.AbstractContextManager[object]:
    """What to hold from choosing `wanted.open_ancestor()` until it has adopted its new child.

    It is the lock itself, and no generator around it, so that Ctrl-C cannot leave it held.
    """
    return family_lock if wanted else contextlib.nullcontext()


def inherited_metadata(parent: BlockScope | None, own: Mapping[str, Any] | None) -> dict[str, Any]:
    return plain_copy("metadata", (parent.metadata if parent else {}) | plain_copy("metadata", own))
