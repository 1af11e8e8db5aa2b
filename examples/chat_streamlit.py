"""A chat in Streamlit.

usage: streamlit run examples/chat_streamlit.py -- PROVIDER MODEL [BASE_URL]
"""

import sys
from contextlib import suppress
from itertools import accumulate

import streamlit as st

from llmevents import Client, Message, StreamError


def connect(provider: str, model: str, base_url: str | None = None) -> Client:
    return Client(provider, model=model, base_url=base_url)


# Each tab has its own client. Closing the tab closes that, which disconnects its stream.
client = st.cache_resource(connect, scope="session", on_release=Client.close)(*sys.argv[1:])
history: list[Message] = st.session_state.setdefault("history", [])
# Streamlit's own Stop cannot wake a script that is waiting, and would leave the answer unmarked.
st.html("<style>[data-testid=stStatusWidget] { display: none }</style>")

# A click runs this script again, on a new thread, while the last run may still be waiting for text.
if stream := st.session_state.pop("stream", None):
    stream.cancel()
    with suppress(StreamError):
        stream.result()
    history.append(stream.message)

for message in history:
    with st.chat_message(message.role):
        st.text(message.text)
        if message.role == "assistant" and not message.complete:
            why = message.error.kind if message.error else message.stop_reason
            st.warning(f"Incomplete: {why}")

if prompt := st.chat_input("Message"):
    history.append(Message.user(prompt))
    st.chat_message("user").text(prompt)
    answer = st.chat_message("assistant").empty()
    st.button("Stop")
    with client.stream(history) as stream, suppress(StreamError):
        st.session_state.stream = stream
        for text in accumulate(stream.text_deltas()):
            answer.text(text)
    st.rerun()
