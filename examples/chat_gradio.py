"""A chat in Gradio. Usage: python examples/chat_gradio.py PROVIDER MODEL [BASE_URL]"""

import sys
import time
from collections import defaultdict
from typing import Any

import gradio as gr

from llmevents import Chat, Client, current_tool
from llmevents.ui.html import ChatHtml

# A reversed column stays scrolled to its end as it grows, unless the reader has scrolled up.
STYLE = """
#conversation { display: flex; flex-direction: column-reverse;
                height: 520px; overflow-y: auto !important }
#conversation > * { flex: 1 0 auto }
"""


def count(to: int) -> str:
    """Count up to a number, slowly."""
    tool = current_tool()
    for number in range(1, to + 1):
        if tool is None or tool.cancelled:
            break
        tool.progress(f"{number}\n")
        time.sleep(0.2)
    return "Counted."


def main(provider: str, model: str, base_url: str | None = None) -> None:
    client = Client(provider, model=model, base_url=base_url)
    pages: dict[str | None, ChatHtml] = defaultdict(
        lambda: ChatHtml(Chat(client, tools=[count], approve={"count"}))
    )

    def send(prompt: str, request: gr.Request) -> Any:
        chat = pages[request.session_hash].chat
        if chat.is_busy or not prompt.strip():
            return gr.skip()
        chat.send(prompt)
        return ""

    def show(shown: object, request: gr.Request) -> Any:
        page = pages[request.session_hash]
        version, asking = (page.chat.id, page.version), page.asking
        if version == shown:
            return gr.skip()
        buttons = [gr.Button(interactive=asking is not None) for _ in ("Allow", "Deny")]
        return version, asking, page.html(), page.status(), page.last_answer(), *buttons

    def decide(asking: tuple[str, int] | None, label: str, request: gr.Request) -> None:
        if asking:
            pages[request.session_hash].chat.bus.decide(*asking, label == "Allow")

    def stop(request: gr.Request) -> None:
        pages[request.session_hash].chat.stop()

    def clear(request: gr.Request) -> None:
        if page := pages.pop(request.session_hash, None):
            page.chat.close()

    with gr.Blocks() as app:
        shown, asking = gr.State(), gr.State()
        answer = gr.Textbox(visible="hidden")
        conversation = gr.HTML(elem_id="conversation")
        box = gr.Textbox(placeholder="Message", show_label=False, submit_btn="Send")
        box.submit(send, box, box, trigger_mode="multiple")
        with gr.Row():
            gr.Button("Stop", min_width=80).click(stop)
            buttons = [gr.Button(label, min_width=80) for label in ("Allow", "Deny")]
            copy = gr.Button("Copy", min_width=80)
            gr.Button("Clear", min_width=80).click(clear)
        status = gr.Textbox(show_label=False, container=False, interactive=False)
        for button in buttons:
            button.click(decide, [asking, button])
        copy.click(None, answer, js="text => { navigator.clipboard.writeText(text) }")
        outputs = [shown, asking, conversation, status, answer, *buttons]
        gr.Timer(0.2).tick(show, shown, outputs, show_progress="hidden", concurrency_limit=None)
        app.unload(clear)
    app.launch(css=STYLE)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
