"""A chat as HTML, for Streamlit, Gradio or a page of your own."""

from llmevents.ui.html.chat_html import ChatHtml

__all__ = ["ChatHtml"]
