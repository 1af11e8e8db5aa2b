"""Serves relayed calls to browsers, which may come and go. A real one checks who is asking.

usage: REDIS_URL=redis://host:6379 uvicorn --app-dir examples relay_web:app
"""

import os

from fastapi import FastAPI, Header
from fastapi.responses import StreamingResponse

from llmevents.relay import RedisFollower
from llmevents.web import SSEBody

REDIS_URL = os.environ["REDIS_URL"]
app = FastAPI()


@app.get("/calls/{stream_id}")
async def call(stream_id: str, last_event_id: int | None = Header(None, ge=0)) -> StreamingResponse:
    body = SSEBody(RedisFollower(REDIS_URL, stream_id, after=last_event_id))
    return StreamingResponse(body, headers=body.headers)
