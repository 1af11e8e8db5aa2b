"""A chat as HTML, read while it is under way."""

import threading

from helpers import WAIT

from llmevents import Chat, ToolCall
from llmevents.testing import Reply
from llmevents.ui.html import ChatHtml


def shell(script: str) -> str:
    """Run a script."""
    return "Done."


def test_what_is_to_be_approved_is_never_folded_away(llm_server):
    script = "\n".join("rm -rf data" if number == 10 else "echo" for number in range(20))
    llm_server.add(Reply(ToolCall("c", "shell", {"script": script})), "Done.")
    asked = threading.Event()
    with Chat(llm_server.client(), tools=[shell], approve={"shell"}) as chat:
        page = ChatHtml(chat, buttons=True)
        chat.bus.on_message_end(lambda event: page.html())
        chat.bus.on_approval_start(lambda event: asked.set())
        chat.send("Tidy up")
        assert asked.wait(WAIT)
        assert "rm -rf data" in page.html() and "<details>" not in page.html()
        assert ChatHtml(chat).asking == page.asking == (chat.transcript.turns[0].id, 0)
        chat.stop()


def test_a_copied_failure_is_in_plain_words(llm_server):
    llm_server.add(Reply.http_error(401))
    with Chat(llm_server.client()) as chat:
        chat.send("Hi").result(WAIT)
        assert "key" in ChatHtml(chat).last_answer()


def test_the_status_of_a_functions_chat_names_the_model_that_answered():
    with Chat(lambda run, history: Reply("Hi", model="small-1").stream().run()) as chat:
        chat.send("Hi").result(WAIT)
        assert ChatHtml(chat).status().startswith("small-1 · ")
