"""The kinds of output item in the Responses API, and the decoder's record of each item."""

import re

import attrs

from llmevents.formats.decoder import string
from llmevents.values.jsonvalue import Json

# These item types call the application's own tools. Each maps to the field with its arguments.
CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
# These item types call built-in tools that the client may have to run. Each maps to the field with
# its arguments.
BUILT_IN_CALLS = {
    "local_shell_call": "action",
    "shell_call": "action",
    "apply_patch_call": "operation",
    "computer_call": "action",
    "tool_search_call": "arguments",
    "video_read_call": "",
    "video_metadata_call": "",
}
# The arguments of these two are the item's own fields.
VIDEO_CALLS = ("video_read_call", "video_metadata_call")
# In a user's message these are not content. Each is an item of the input, beside the messages.
USER_ITEMS = re.compile(
    r"mcp_approval_response|item_reference|\w+_call_output|tool_search_output"
    r"|compaction|compaction_trigger|additional_tools|configuration_update"
)
_OTHER_KINDS = {
    *("compaction", "program", "additional_tools", "configuration_update"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("reasoning_deadline", "current_time_reminder"),
}


def is_known(kind: str) -> bool:
    """Whether `Policy.strict_blocks` accepts this kind of item as a provider part."""
    return kind in _OTHER_KINDS or kind.endswith(("_call", "_output"))


def is_run_by_client(kind: str, data: Json) -> bool:
    """Whether this item calls a built-in tool that the client must run, and not the server."""
    if kind in ("tool_search_call", *VIDEO_CALLS):
        return data.get("execution") == "client"
    environment = data.get("environment")
    hosted = isinstance(environment, dict) and string(environment.get("type")).startswith(
        "container"
    )
    return kind in BUILT_IN_CALLS and not hosted


@attrs.define(eq=False)
class Item:
    """What the decoder has seen of one output item.

    Attributes:
        number: The item's position in order of arrival.
        kind: The item's `type`.
        opening: The item as it first arrived, for kinds that are emitted only when whole. It is
            used if the final form never comes.
        done: Whether the item's final form has been read.
        was_empty: Whether that form was a message with no content, which a later copy may have.
        named: Whether the call's name has been reported.
        had_deltas: Whether any delta event has brought text for the item.
        keys: The assembler key for each of the item's parts, by the part's kind and index.
        filled: The keys of the parts whose text has been reported.
        cited: Whether citations came as events, so that those in the final form are repeats.
        commentary: Whether it is a message whose `phase` is "commentary".
        announced: The `content_index` of each part that an event has said is new.
        open_keys: By kind of part, the key of the latest one, until it is done.
    """

    number: int
    kind: str
    opening: Json | None = None
    done: bool = False
    was_empty: bool = False
    named: bool = False
    had_deltas: bool = False
    keys: dict[tuple[str, int], tuple[int, int]] = attrs.Factory(dict)
    filled: set[tuple[int, int]] = attrs.Factory(set)
    cited: bool = False
    commentary: bool = False
    announced: set[int | None] = attrs.Factory(set)
    open_keys: dict[str, tuple[int, int]] = attrs.Factory(dict)

    def key(self, field: str, index: int | None) -> tuple[int, int]:
        """The assembler's key for one of the item's parts."""
        return self.keys.setdefault((field, index or 0), (self.number, len(self.keys)))


class ItemTable:
    """Finds the item that an event refers to.

    Some gateways change an item's id from event to event, and llama.cpp sends no `output_index`, so
    either one has to be enough.
    """

    def __init__(self) -> None:
        self.items: list[Item] = []
        self.by_kind: dict[str, list[Item]] = {}
        self._by_index: dict[int | None, Item] = {}
        self._by_id: dict[str, Item] = {}

    def add(self, kind: str, index: int | None, *ids: object) -> Item:
        item = Item(len(self.items), kind)
        self.items.append(item)
        self.by_kind.setdefault(kind, []).append(item)
        if index is not None:
            self._by_index[index] = item
        self._by_id.update({id: item for id in map(string, ids) if id})
        return item

    def find(self, kind: str, index: int | None, *ids: object) -> Item | None:
        """Find an item of this kind by its index, or else by any of `ids`.

        If neither matches and the event has no index, the latest item of the kind is returned,
        unless it is done.
        """
        item = self._by_index.get(index)
        if item is not None and item.kind == kind:
            return item
        if item := self.with_id(kind, *ids):
            return item
        latest = self.by_kind.get(kind, [None])[-1]
        return latest if latest and index is None and not latest.done else None

    def with_id(self, kind: str, *ids: object) -> Item | None:
        found = (self._by_id.get(string(id)) for id in ids)
        return next((item for item in found if item and item.kind == kind), None)
