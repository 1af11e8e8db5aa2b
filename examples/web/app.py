"""A chat page. Usage: python examples/web/app.py PROVIDER MODEL [BASE_URL]

It needs fastapi and uvicorn, and listens on 127.0.0.1, at port 8000 or $PORT.
"""

import os
import sys
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.responses import FileResponse, StreamingResponse

from llmevents import Client, ConfigError, from_wire
from llmevents.subscribers import EventLogger
from llmevents.web import SSEBody

SYSTEM = "Answer briefly, in plain text."


def create_app(provider: str, model: str, base_url: str | None = None) -> FastAPI:
    client = Client(provider, model=model, base_url=base_url)
    client.bus.subscribe(EventLogger())  # Of a failure, the page is told only the kind.
    app = FastAPI()

    @app.get("/")
    async def page() -> FileResponse:
        return FileResponse(Path(__file__).with_name("index.html"))

    @app.post("/chat")
    async def chat(posted: dict[str, Any]) -> StreamingResponse:
        try:
            # The page posts its turns as AG-UI's messages. A system turn among them is refused.
            stream = client.stream(from_wire(posted, "ag-ui").messages, system=SYSTEM)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        body = SSEBody(stream)
        return StreamingResponse(body, headers=body.headers)

    return app


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    try:
        uvicorn.run(create_app(*sys.argv[1:]), port=int(os.environ.get("PORT", 8000)))
    except ConfigError as error:
        sys.exit(str(error))
