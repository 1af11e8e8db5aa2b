"""A chat in Gradio. Usage: python examples/chat_gradio.py PROVIDER MODEL [BASE_URL]"""

import html
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Literal

import gradio as gr

from llmevents import Client, Message, Stream, StreamError


def bubbles(history: list[Message]) -> list[gr.ChatMessage]:
    shown = []
    for message in history:
        role: Literal["user", "assistant"] = "user" if message.role == "user" else "assistant"
        # Gradio reads HTML even with `render_markdown=False`, and would load an image.
        shown.append(gr.ChatMessage(html.escape(message.text), role))
        if message.stop_reason and not message.complete:
            why = message.error.kind if message.error else message.stop_reason
            shown.append(gr.ChatMessage("", role, {"title": f"Incomplete: {why}"}))
    return shown


def main(provider: str, model: str, base_url: str | None = None) -> None:
    client = Client(provider, model=model, base_url=base_url)
    running: dict[str | None, Stream] = {}

    async def answer(
        prompt: str, history: list[Message], request: gr.Request
    ) -> AsyncIterator[tuple[object, object]]:
        history.append(Message.user(prompt))
        running[request.session_hash] = stream = client.stream(history)
        try:
            async with stream:
                yield bubbles(history), gr.Textbox("", submit_btn=False, stop_btn="Stop")
                with suppress(StreamError):
                    async for _ in stream.text_deltas():
                        yield bubbles([*history, stream.message]), gr.skip()
        finally:
            del running[request.session_hash]
            history.append(stream.message)
        yield bubbles(history), gr.Textbox(submit_btn="Send", stop_btn=False)

    def stop(request: gr.Request) -> None:
        if stream := running.get(request.session_hash):
            stream.cancel()

    with gr.Blocks() as app:
        history = gr.State([])
        chat = gr.Chatbot(render_markdown=False, latex_delimiters=[], show_label=False)
        box = gr.Textbox(placeholder="Message", show_label=False, submit_btn="Send")
        box.submit(answer, [box, history], [chat, box], concurrency_limit=None)
        box.stop(stop)  # With `cancels=`, Gradio would not let `answer` mark the ending.
        chat.clear(stop).then(list, None, history)
        app.unload(stop)
    app.launch(css=".message span { white-space: pre-wrap }")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
