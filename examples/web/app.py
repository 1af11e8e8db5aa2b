"""A chat page. Usage: python examples/web/app.py PROVIDER MODEL [BASE_URL]

It needs fastapi and uvicorn, and listens on 127.0.0.1, at port 8000 or $PORT.
"""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import uvicorn
from fastapi import Body, FastAPI
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import BaseModel, Field

from llmevents import Client, ConfigError, Message
from llmevents.subscribers import EventLogger
from llmevents.web import SSEBody

SYSTEM = "Answer briefly, in plain text."


class Turn(BaseModel):
    role: Literal["user", "assistant"]  # Never "system": that is not the browser's to write.
    text: str = Field(min_length=1)


def create_app(provider: str, model: str, base_url: str | None = None) -> FastAPI:
    client = Client(provider, model=model, base_url=base_url)
    client.bus.subscribe(EventLogger())  # Of a failure, the page is told only the kind.
    app = FastAPI()

    @app.get("/")
    async def page() -> FileResponse:
        return FileResponse(Path(__file__).with_name("index.html"))

    @app.post("/chat")
    async def chat(turns: Annotated[list[Turn], Body(min_length=1)]) -> StreamingResponse:
        history = [Message(turn.role, [turn.text]) for turn in turns]
        body = SSEBody(client.stream(history, system=SYSTEM))
        return StreamingResponse(body, headers=body.headers)

    return app


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    try:
        uvicorn.run(create_app(*sys.argv[1:]), port=int(os.environ.get("PORT", 8000)))
    except ConfigError as error:
        sys.exit(str(error))
