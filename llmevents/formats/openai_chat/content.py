"""Encodes the content of a Chat Completions message: its text, images and files."""

from collections.abc import Sequence

from llmevents.formats import files
from llmevents.formats.encoding import cache_mark, given
from llmevents.formats.hints import BREAKPOINT
from llmevents.formats.models import model_of
from llmevents.formats.target import Target
from llmevents.values import media
from llmevents.values.jsonvalue import Json
from llmevents.values.message import File, Image, Part, ProviderPart, Text

# These are the types of content part that OpenAI or another host of the format has.
PART_TYPES = {"text", "file", "input_audio", "input_video"}
PART_TYPES |= {"image_url", "audio_url", "video_url", "document_url", "file_url"}

_Content = str | list[Json] | None


def content_of(parts: Sequence[Part], target: Target) -> str | list[Json]:
    """One plain text is a string, which is all that some servers take. Anything else is a list."""
    content = [_part(part, target) | mark_of(part, target) for part in parts]
    is_plain = all(part.keys() == {"type", "text"} for part in content)
    if is_plain and (len(parts) == 1 or any(isinstance(part, File) for part in parts)):
        return "\n\n".join(part["text"] for part in content)
    return content


def mark_of(part: Part, target: Target) -> Json:
    """The members that carry a part's cache mark, if it has one."""
    if not (mark := cache_mark(part)):
        return {}
    return BREAKPOINT if model_of(target).cache_breakpoints else {"cache_control": mark}


def join_content(first: _Content, second: _Content) -> _Content:
    """The content of one message that stands for two."""
    if not (first and second):
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    lists = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in (first, second))
    return [part for parts in lists for part in parts]


def _part(part: Part, target: Target) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, ProviderPart):
        return {"type": part.kind, **part.data}
    if isinstance(part, Image):
        image = given(url=files.url_of(part), detail=part.provider_data.get("detail"))
        return {"type": "image_url", "image_url": image}
    assert isinstance(part, File)
    if files.is_inline_text(part):
        return {"type": "text", "text": files.quoted(part)}
    return _file(part, target)


def _file(file: File, target: Target) -> Json:
    dialect, kind = target.dialect, media.kind_of(file.media_type)
    kind = "document" if kind == "text" else kind
    if ("id" if file.id else f"{kind}_url" if file.url else kind) not in dialect.files:
        bytes_of = [name for name in ("document", "audio", "video") if name in dialect.files]
        urls_of = [name.removesuffix("_url") for name in dialect.files if name.endswith("_url")]
        ways = [f"{', '.join(['text', *bytes_of])} as bytes"]
        if urls_of:
            ways.append(f"{', '.join(urls_of)} by URL")
        if "id" in dialect.files:
            ways.append("an id")
        raise files.cannot_take(file, target, "; ".join(ways))
    if dialect.file_parts == "mistral":
        return _mistral_file(file, kind)
    if file.id:
        return {"type": "file", "file": {"file_id": file.id}}
    if kind == "document":
        return {
            "type": "file",
            "file": {"filename": files.name_of(file), "file_data": files.url_of(file)},
        }
    if kind == "video" or file.url:
        return {"type": f"{kind}_url", f"{kind}_url": {"url": files.url_of(file)}}
    format = media.extension_of(file.media_type or "")
    if dialect.audio_formats and format not in dialect.audio_formats:
        raise files.cannot_take(file, target, f"audio as {' or '.join(dialect.audio_formats)}")
    return {"type": "input_audio", "input_audio": {"data": files.base64_of(file), "format": format}}


def _mistral_file(file: File, kind: media.Kind) -> Json:
    if file.id:
        return {"type": "file", "file_id": file.id}
    if kind == "audio":
        return {"type": "input_audio", "input_audio": file.url or files.base64_of(file)}
    return given(type="document_url", document_url=files.url_of(file), document_name=file.name)
