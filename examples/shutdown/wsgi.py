"""A Flask app with one client, made before the workers fork. See gunicorn_config.py."""

from flask import Flask, Response, request

from llmevents import Client
from llmevents.web import SSEBody

client = Client("anthropic", model="claude-sonnet-5-5")
app = Flask(__name__)


@app.post("/chat")
def chat() -> Response:
    body = SSEBody(client.stream(request.get_json()["question"]))
    return Response(body, headers=body.headers)
