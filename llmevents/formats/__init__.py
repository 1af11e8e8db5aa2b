"""The wire formats. Each has a package with the modules `decode`, `encode` and `request`.

`registry.py` lists the formats, and `framing/` splits a response's bytes into frames.
"""
