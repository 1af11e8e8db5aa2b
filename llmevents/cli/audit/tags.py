"""A call's `metadata` as text, in the form that `--where` takes."""

from typing import Any

from llmevents import ConfigError
from llmevents.bus.where import tag_text
from llmevents.jsonvalue import dumps


def wanted_tags(pairs: list[str]) -> dict[str, set[str]]:
    """The values that each tag may have, from the `--where` options."""
    wanted: dict[str, set[str]] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise ConfigError(f"--where takes KEY=VALUE, such as user=u-17, not {pair!r}")
        wanted.setdefault(key, set()).add(value)
    return wanted


def has_tags(tags: dict[str, Any], wanted: dict[str, set[str]]) -> bool:
    return all(key in tags and tag_text(tags[key]) in values for key, values in wanted.items())


def tag_pairs(tags: dict[str, Any], inherited: dict[str, Any] | None = None) -> list[str]:
    """`key=value` for each tag that is not inherited. Quotes keep odd text unambiguous."""
    own = [item for item in tags.items() if item not in (inherited or {}).items()]
    return [f"{_word(key)}={_word(tag_text(value))}" for key, value in own]


def _word(text: str) -> str:
    return text if text.split() == [text] and "=" not in text else dumps(text)
