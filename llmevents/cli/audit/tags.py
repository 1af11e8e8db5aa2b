"""A call's `metadata` as text, in the form that `--where` takes."""

from typing import Any

from llmevents.jsonvalue import dumps


def tag_text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value)


def tag_pairs(tags: dict[str, Any], inherited: dict[str, Any] | None = None) -> list[str]:
    """`key=value` for each tag that is not inherited. Quotes keep one from passing for two."""
    own = [item for item in tags.items() if item not in (inherited or {}).items()]
    return [f"{_word(key)}={_word(tag_text(value))}" for key, value in own]


def _word(text: str) -> str:
    return text if text.split() == [text] and "=" not in text else dumps(text)
