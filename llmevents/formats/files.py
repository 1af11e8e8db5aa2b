"""What the encoders share about images and files."""

import base64

import attrs

from llmevents.formats.target import Target
from llmevents.values import media
from llmevents.values.errors import ConfigError
from llmevents.values.jsonvalue import encoding_of
from llmevents.values.message import File, Image

_COMMON_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")


def normalise(part: Image | File) -> Image | File:
    """Return an `Image` or a `File`, as the media type demands. A text file becomes UTF-8."""
    if isinstance(part, Image):
        found = _file_type(part)
        if found is None:
            return part
        part = File(
            data=part.data, url=part.url, media_type=found, provider_data=part.provider_data
        )
    try:
        inline = media.read_data_url(part.url or "")
    except ValueError as error:
        raise ConfigError(f"{_label(part)} has a data: URL that is not base64: {error}") from None
    if inline:
        part = attrs.evolve(part, url=None, data=inline[0])
    kind = media.kind_of(part.media_type)
    if kind == "image" and part.id is None:
        return Image(
            data=part.data,
            url=part.url,
            media_type=part.media_type,
            provider_data=part.provider_data,
        )
    if kind == "text" and part.data:
        part = attrs.evolve(part, data=_as_utf8(part, part.data))
    if part.data == b"":
        raise ConfigError(f"{_label(part)} is empty")
    return attrs.evolve(part, media_type=part.media_type and media.bare(part.media_type))


def _file_type(image: Image) -> str | None:
    """The media type of an `Image` that holds some other kind of file, or else `None`."""
    # An image service may render a page of a PDF at a URL that ends in ".pdf".
    by_url = image.media_type or media.type_of_url(image.url or "")
    found = media.type_of_data(image.data) if image.data else by_url
    if media.PDF in (found, media.bare(image.media_type or "")):
        return media.PDF
    return (
        image.media_type if media.kind_of(image.media_type) in ("text", "audio", "video") else None
    )


def _as_utf8(file: File, data: bytes) -> bytes:
    try:
        return data.decode(encoding_of(data[:4])).encode()
    except UnicodeError as error:
        raise ConfigError(f"{_label(file)} is not UTF-8 or UTF-16 text: {error}") from None


def _label(file: File) -> str:
    return f"the file {file.name!r}" if file.name else "a file"


def cannot_take(file: File, target: Target, instead: str) -> ConfigError:
    """`instead` names the files that the provider does take."""
    how = "by URL" if file.url else "by id" if file.id else "as bytes"
    what = f"{_label(file)} ({file.media_type or 'of unknown type'}, {how})"
    return ConfigError(f"{target.provider} cannot take {what}. It takes {instead}")


def is_inline_text(file: File) -> bool:
    return file.data is not None and media.kind_of(file.media_type) == "text"


def text_of(file: File) -> str:
    return (file.data or b"").decode()


def quoted(file: File) -> str:
    """A text file as text for the prompt, for formats that have no part for one."""
    return f"<file name={name_of(file)!r}>\n{text_of(file)}\n</file>"


def name_of(file: File) -> str:
    return file.name or f"file.{media.extension_of(file.media_type or media.PDF)}"


def base64_of(part: Image | File) -> str:
    return base64.b64encode(part.data or b"").decode()


def url_of(part: Image | File) -> str:
    return part.url or f"data:{part.media_type};base64,{base64_of(part)}"


def common_image(image: Image, target: Target) -> Image:
    """The image for a provider that takes four types, and checks the type against the bytes."""
    try:
        inline = media.read_data_url(image.url or "")
    except ValueError as error:
        raise ConfigError(f"an image has a data: URL that is not base64: {error}") from None
    data, stated = inline or (image.data, image.media_type)
    if data is None:
        return image
    found = media.type_of_data(data) or media.bare(stated or "").replace("/jpg", "/jpeg")
    if found not in _COMMON_IMAGES:
        raise ConfigError(
            f"{target.provider} takes no {found} image: convert it to JPEG, PNG, GIF or WebP"
        )
    return attrs.evolve(image, data=data, url=None, media_type=found)


def require_data(image: Image, provider: str) -> Image:
    if image.data is None:
        raise ConfigError(f"{provider} takes no image URLs: pass Image(data=...) instead")
    return image
