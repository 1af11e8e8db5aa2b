"""The wire formats. Each has a package with a `decode` module and an `encode` module.

`registry.py` lists the formats, and `framing/` splits a response's bytes into frames.
"""
