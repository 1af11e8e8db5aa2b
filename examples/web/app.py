"""A chat page. Usage: python examples/web/app.py PROVIDER MODEL [BASE_URL]

It needs fastapi and uvicorn, and listens on 127.0.0.1, at port 8000 or $PORT. Each browser has a
chat of its own, which a cookie names. A turn goes on while its page is away.
"""

import asyncio
import json
import os
import secrets
import sys
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Body, Cookie, Depends, FastAPI, HTTPException
from fastapi.responses import FileResponse, StreamingResponse

from llmevents import Bus, Chat, Client, ConfigError, current_tool
from llmevents.ui.html import ChatHtml

MAX_CHATS = 100
pages: OrderedDict[str, ChatHtml] = OrderedDict()
app = FastAPI()


def count(to: int) -> str:
    """Count up to a number, slowly."""
    tool = current_tool()
    for number in range(1, to + 1):
        if tool is None or tool.cancelled:
            break
        tool.progress(f"{number}\n")
        time.sleep(0.2)
    return "Counted."


async def own_page(session: Annotated[str, Cookie()] = "") -> ChatHtml:
    if session not in pages:
        raise HTTPException(403, "This chat is over. Reload the page.")
    pages.move_to_end(session)
    return pages[session]


Page = Annotated[ChatHtml, Depends(own_page)]


@app.get("/")
async def index(session: Annotated[str, Cookie()] = "") -> FileResponse:
    response = FileResponse(Path(__file__).with_name("index.html"))
    response.headers["cache-control"] = "no-store"
    if session not in pages:
        # With a bus of its own, a chat cannot reach another's runs, whatever id is posted.
        chat = Chat(app.state.client, bus=Bus(), tools=[count], approve={"count"})
        session = secrets.token_urlsafe()
        pages[session] = ChatHtml(chat, buttons=True)
        response.set_cookie("session", session, httponly=True, samesite="strict")
    if len(pages) > MAX_CHATS:
        await asyncio.to_thread(pages.popitem(last=False)[1].chat.close)
    return response


@app.get("/follow")
async def follow(page: Page) -> StreamingResponse:
    return StreamingResponse(changes(page), media_type="text/event-stream")


async def changes(page: ChatHtml) -> AsyncIterator[str]:
    """Each connection begins with all the turns, so a page resumes by connecting again."""
    sent: list[str] = []
    version = None
    yield "retry: 500\n\n"
    while True:
        if version != page.version:
            version, turns = page.version, page.turns()
            changed = {n: html for n, html in enumerate(turns) if sent[n : n + 1] != [html]}
            state = {"count": len(turns), "busy": page.chat.is_busy, "status": page.status()}
            yield f"data: {json.dumps(state | {'changed': changed})}\n\n"
            sent = turns
        await asyncio.sleep(0.05)


@app.post("/send")
async def send(page: Page, text: Annotated[str, Body(embed=True)]) -> None:
    try:
        page.chat.send(text)
    except ConfigError as error:
        raise HTTPException(409, str(error)) from None


@app.post("/stop")
async def stop(page: Page) -> None:
    page.chat.stop()


@app.post("/decide")
async def decide(page: Page, decision: Annotated[tuple[str, int, bool], Body(embed=True)]) -> bool:
    return page.chat.bus.decide(*decision)


def main(provider: str, model: str, base_url: str | None = None) -> None:
    try:
        app.state.client = Client(provider, model=model, base_url=base_url)
    except ConfigError as error:
        sys.exit(str(error))
    uvicorn.run(app, port=int(os.environ.get("PORT", 8000)), timeout_graceful_shutdown=1)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
