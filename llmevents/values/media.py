"""Media types: telling them from a file's first bytes or its name, and sorting them into kinds."""

import base64
import mimetypes
import re
from pathlib import PurePosixPath
from typing import Literal

Kind = Literal["image", "text", "audio", "video", "document"]

PDF = "application/pdf"
_OFFICE = "application/vnd.openxmlformats-officedocument"
# These are the types that providers name, as they spell them. `mimetypes` is asked only about other
# extensions, because its answers for these differ from one machine to the next.
_BY_EXTENSION = {
    "pdf": PDF,
    "ts": "text/plain",  # It is TypeScript far more often than video.
    "txt": "text/plain",
    "md": "text/markdown",
    "csv": "text/csv",
    "html": "text/html",
    "json": "application/json",
    "yaml": "application/yaml",
    "doc": "application/msword",
    "docx": f"{_OFFICE}.wordprocessingml.document",
    "xls": "application/vnd.ms-excel",
    "xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    "mp3": "audio/mpeg",
    "wav": "audio/wav",
    "m4a": "audio/mp4",
    "ogg": "audio/ogg",
    "flac": "audio/flac",
    "mp4": "video/mp4",
    "mov": "video/quicktime",
    "mkv": "video/x-matroska",
    "webm": "video/webm",
    "wmv": "video/x-ms-wmv",
}
_EXTENSIONS = {name: extension for extension, name in _BY_EXTENSION.items()} | {"audio/wave": "wav"}
_FIRST_BYTES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
    PDF: rb"%PDF-",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mpeg": rb"ID3[\x02-\x04]|\xff[\xfb\xf3\xf2]",
    "audio/ogg": rb"OggS\x00",
    "audio/flac": rb"fLaC",
    "audio/mp4": rb"....ftypM4A",
    "video/mp4": rb"....ftyp(iso|mp4|avc)",
}
_TEXT = re.compile(r"text/|application/(.*\+|x-)?(json|xml|yaml|toml|javascript|sql|sh)$")
_DATA_URL = re.compile(r"data:([^;,]*+)[^,]*;base64,(.*)", re.DOTALL)


def type_of_data(data: bytes) -> str | None:
    matches = (name for name, head in _FIRST_BYTES.items() if re.match(head, data, re.DOTALL))
    return next(matches, None)


def type_of_url(url: str) -> str | None:
    if inline := _DATA_URL.fullmatch(url):
        return inline[1]
    return type_of_name(re.sub(r"^\w+://[^/]*|[?#].*", "", url))


def type_of_name(name: str) -> str | None:
    suffix = PurePosixPath(name).suffix.lower()
    return _BY_EXTENSION.get(suffix[1:]) or mimetypes.guess_type(f"file{suffix}")[0]


def bare(media_type: str) -> str:
    """The type without parameters such as `charset`."""
    return media_type.partition(";")[0].strip().lower()


def extension_of(media_type: str) -> str:
    """The usual extension, without its dot. Providers use it as the name of a format."""
    name = bare(media_type)
    return _EXTENSIONS.get(name) or name.partition("/")[2].removeprefix("x-")


def kind_of(media_type: str | None) -> Kind:
    """A file of unknown type is taken for a document, as most that are sent by URL or id are."""
    name = bare(media_type or "")
    kinds: tuple[Kind, ...] = ("image", "audio", "video")
    other: Kind = "text" if _TEXT.match(name) else "document"
    return next((kind for kind in kinds if name.startswith(f"{kind}/")), other)


def read_data_url(url: str) -> tuple[bytes, str] | None:
    """The bytes and media type of a base64 `data:` URL, or `None` for any other URL."""
    inline = _DATA_URL.fullmatch(url)
    return (base64.b64decode(inline[2]), inline[1]) if inline else None
