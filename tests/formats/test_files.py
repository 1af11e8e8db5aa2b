"""Files in a request."""

import base64
import json

import pytest
from acceptance import CHECKS
from helpers import PROVIDER_OF, body_for

from llmevents import (
    ConfigError,
    File,
    Image,
    Message,
    ProviderPart,
    ToolCall,
    from_wire,
    message_from_dict,
    to_dict,
)

PDF = b"%PDF-1.7 report"
WAV = b"RIFF\0\0\0\0WAVEfmt "
URL = "https://files.example/report.pdf"
FILES = {
    "pdf": File(data=PDF, name="Q3 report.pdf"),
    "text": File(data="Tromsø".encode(), name="notes.md"),
    "audio": File(data=WAV),
    "video": File(data=b"\0\0\0\x18ftypisom"),
    "url": File(url=URL),
    "id": File(id="file_1"),
}
TAKEN = {
    "openai-chat": "pdf text audio id",
    "openai-responses": "pdf text audio url id",
    "anthropic": "pdf text url id",
    "gemini": "pdf text audio video url id",
    "gemini-interactions": "pdf text audio video url id",
    "bedrock": "pdf text audio video",
    "ollama": "text",
}


def b64(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("format", CHECKS)
def test_a_file_is_sent_in_the_sdks_shape_or_refused(format, kind):
    file, provider = FILES[kind], PROVIDER_OF[format]
    history = [Message.user(file, "Sum it up.")]
    if kind not in TAKEN[format].split():
        with pytest.raises(ConfigError, match=r"cannot take .* It takes"):
            body_for(history, provider)
        return
    body = body_for(history, provider)
    CHECKS[format](body, provider)
    text = json.dumps(body, ensure_ascii=False)
    assert (file.url or file.id or b64(file.data)) in text or (kind == "text" and "Tromsø" in text)
    assert body_for([message_from_dict(to_dict(history[0]))], provider) == body


@pytest.mark.parametrize("format", [f for f in CHECKS if f != "ollama"])
def test_a_pdf_as_a_tool_result_or_as_an_image_goes_as_a_file(format):
    provider, call = PROVIDER_OF[format], ToolCall("c1", "read", {})
    history = [
        Message.user("Go"),
        Message.assistant(call),
        Message.tool_result(call, File(data=PDF)),
    ]
    body = body_for(history, provider)
    CHECKS[format](body, provider)
    assert b64(PDF) in json.dumps(body)
    as_file = body_for([Message.user(File(data=PDF))], provider)
    assert body_for([Message.user(Image(data=PDF, media_type="image/png"))], provider) == as_file


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(encoding):
    saved = File(data="Tromsø".encode(encoding), name="notes.md")
    assert body_for([Message.user(saved)], "gemini") == body_for(
        [Message.user(FILES["text"])], "gemini"
    )


@pytest.mark.parametrize(
    ("data", "words"), [("Tromsø".encode("cp1252"), "'a.txt' is not UTF-8"), (b"", "is empty")]
)
def test_text_that_cannot_be_read(data, words):
    with pytest.raises(ConfigError, match=words):
        body_for([Message.user(File(data=data, name="a.txt"))], "anthropic")


def test_openai_style_file_and_audio_parts():
    parts = [Message.user(FILES["pdf"], FILES["audio"], FILES["id"])]
    dicts = body_for(parts, "openai-chat")["messages"]
    assert body_for(dicts, "gemini") == body_for(parts, "gemini")


def test_bedrocks_documents_get_names_that_it_takes():
    (turn,) = body_for([Message.user(FILES["pdf"], FILES["pdf"])], "bedrock")["messages"]
    text, *documents = turn["content"]
    assert "text" in text
    assert [d["document"]["name"] for d in documents] == ["Q3 report pdf", "Q3 report pdf (2)"]


@pytest.mark.parametrize("names", [["a", "a", "a (2)"], ["a (2)", "a", "a"]])
def test_a_number_added_to_a_documents_name_does_not_repeat_another_name(names):
    documents = [File(data=PDF, name=name) for name in names]
    (turn,) = body_for([Message.user("Compare", *documents)], "bedrock")["messages"]
    assert len({block["document"]["name"] for block in turn["content"][1:]}) == 3


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "one of data="),
        ({"data": PDF, "url": URL}, "one of data="),
        ({"data": "report.pdf"}, "bytes of the file"),
        ({"data": b"\0\1"}, "pass media_type="),
    ],
)
def test_a_file_that_is_wrongly_made(fields, words):
    with pytest.raises((TypeError, ValueError), match=words):
        File(**fields)


@pytest.mark.parametrize("name", ["app.log", "main.ts", "Dockerfile", None])
def test_a_file_of_no_known_type_is_taken_for_text(name):
    assert File(data=b"x = 1", name=name).media_type == "text/plain"


def test_an_images_own_type_wins_over_its_url():
    (turn,) = body_for([Message.user(Image(url=URL, media_type="image/png"))], "groq")["messages"]
    assert turn["content"] == [{"type": "image_url", "image_url": {"url": URL}}]


def read_image_url(encoded):
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
    request = from_wire({"messages": [{"role": "user", "content": [part]}]}, "openai-chat")
    return part, request.messages[0].parts[0]


@pytest.mark.parametrize("encoded", ["AAAA[REDACTED]AAAA", "AA%2BAAA%2FA%2BAAAAA%2FA", "AA==AAAA"])
def test_data_that_is_not_base64_is_never_read_as_other_bytes(encoded):
    part, read = read_image_url(encoded)
    assert read == ProviderPart("image_url", part)
    posted = {"type": "file", "mediaType": "image/png", "url": part["image_url"]["url"]}
    with pytest.raises(ValueError, match="not base64"):
        from_wire({"messages": [{"role": "user", "parts": [posted]}]}, "ai-sdk")


def test_base64_may_be_wrapped_into_lines():
    assert read_image_url("AAAA\r\nAA==\n")[1].data == bytes(4)
