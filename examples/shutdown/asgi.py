"""A FastAPI app whose audit log has every call's ending, also when the server is stopped.

uvicorn asgi:app --timeout-graceful-shutdown 10
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import Body, FastAPI
from fastapi.responses import StreamingResponse

from llmevents import Client
from llmevents.audit import AuditLog
from llmevents.web import SSEBody

client = Client("anthropic", model="claude-sonnet-5-5")


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    with AuditLog("audit.jsonl") as log, client.bus.subscribe(log):
        yield
        # On a thread, so that the loop is free to run async handlers for the closing events.
        await asyncio.to_thread(client.close)


app = FastAPI(lifespan=lifespan)


@app.post("/chat")
async def chat(question: str = Body(embed=True)) -> StreamingResponse:
    body = SSEBody(client.stream(question))
    return StreamingResponse(body, headers=body.headers)
