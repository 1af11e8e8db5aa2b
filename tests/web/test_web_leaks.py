"""What stays on the server, what a browser may name, and what an unread body lets go of."""

import asyncio
import json
import re

import pytest
from helpers import WAIT

from llmevents import Run, Stream, ToolCall, event_from_dict, from_wire
from llmevents.testing import check_grammar
from llmevents.web import SSEBody


def emits(run):
    run.emit("approved", {"by": "STAFF"})
    with run.tool(ToolCall("c", "f")), Run() as inner:
        inner.emit("approved", {"by": "STAFF"})
        inner.emit("status", "nested")
    run.emit("status", "searching")


@pytest.mark.parametrize("protocol", ["llmevents", "ag-ui", "ai-sdk"])
def test_only_the_custom_events_that_are_named_are_sent(protocol):
    plain, chosen = (
        b"".join(SSEBody(Run(), protocol, loop=emits, **options)).decode()
        for options in ({}, {"custom": ["status"]})
    )
    assert not re.search("approved|STAFF|status|searching", plain)
    assert (
        "searching" in chosen and '"nested"' in chosen and not re.search("approved|STAFF", chosen)
    )
    if protocol == "llmevents":
        check_grammar([event_from_dict(json.loads(d)) for d in re.findall("data: (.*)", plain)])
    else:
        assert "withheld" not in plain


def posted(format, url):
    if format == "ai-sdk":
        message = {"parts": [{"type": "file", "mediaType": "image/png", "url": url}]}
    else:
        message = {"content": [{"type": "image", "source": {"type": "url", "value": url}}]}
    return {"messages": [{"id": "1", "role": "user", **message}]}


@pytest.mark.parametrize("format", ["ag-ui", "ai-sdk"])
def test_a_browser_names_files_only_on_the_hosts_that_are_allowed(format):
    hosts = ["cdn.example.com", "*.files.example", "localhost:81"]
    for url in ("https://CDN.example.com/a", "https://a.files.example/a", "http://localhost:81/a"):
        assert (
            from_wire(posted(format, url), format, file_hosts=hosts).messages[0].parts[0].url == url
        )
        with pytest.raises(ValueError, match="file_hosts= does not allow"):
            from_wire(posted(format, url), format)
    for host in ("localhost:82", "cdn.example.com.example", "cdn.example.com@other.example"):
        with pytest.raises(ValueError):
            from_wire(posted(format, f"http://{host}/a"), format, file_hosts=hosts)


@pytest.mark.parametrize("how", ["closed", "closed on a thread", "dropped", "left by its run"])
def test_an_async_source_that_is_never_read_is_closed(how, bus, event_recorder):
    class Chunks:
        def __aiter__(self):
            pytest.fail("it was read")

        async def aclose(self):
            closed.set()

    async def main():
        if how == "left by its run":
            async with Run():
                Stream(Chunks(), bus=bus)
        elif how == "dropped":
            SSEBody(Stream(Chunks(), bus=bus))
        else:
            body = SSEBody(Stream(Chunks(), bus=bus))
            body.close() if how == "closed" else await asyncio.to_thread(body.close)
        await asyncio.wait_for(closed.wait(), WAIT)

    closed = asyncio.Event()
    asyncio.run(main())
    assert event_recorder.wait_for("message_end").message.stop_reason == "cancelled"
