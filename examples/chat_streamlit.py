"""A chat in Streamlit.

Usage: streamlit run examples/chat_streamlit.py -- PROVIDER MODEL [BASE_URL]
"""

import sys
import time

import streamlit as st

from llmevents import Chat, Client, current_tool
from llmevents.ui.html import ChatHtml


def count(to: int) -> str:
    """Count up to a number, slowly."""
    tool = current_tool()
    for number in range(1, to + 1):
        if tool is None or tool.cancelled:
            break
        tool.progress(f"{number}\n")
        time.sleep(0.2)
    return "Counted."


def connect(provider: str, model: str, base_url: str | None = None) -> ChatHtml:
    client = Client(provider, model=model, base_url=base_url)
    return ChatHtml(Chat(client, tools=[count], approve={"count"}))


def show_conversation() -> None:
    with st.container(height=520, autoscroll=True):
        for turn in page.turns():
            st.html(turn)
    # The buttons are below a box of a fixed height, so they stay where they are.
    with st.container(horizontal=True):
        st.button("Stop", on_click=chat.stop, disabled=not chat.is_busy)
        if asking := page.asking:
            st.button("Allow", key=f"y{asking}", on_click=chat.bus.decide, args=(*asking, True))
            st.button("Deny", key=f"n{asking}", on_click=chat.bus.decide, args=(*asking, False))
        st.text(page.status())


# Each tab has its own chat, which is closed with the tab.
for_tab = st.cache_resource(connect, scope="session", on_release=lambda page: page.chat.close())
page: ChatHtml = for_tab(*sys.argv[1:])
chat = page.chat
# Streamlit's own Stop would end only this script, and not the turn.
st.html("<style>[data-testid=stStatusWidget] { display: none }</style>")
prompt = st.chat_input("Message")
if prompt and prompt.strip():
    chat.stop()
    chat.send(prompt)
st.fragment(show_conversation, run_every=0.2)()
