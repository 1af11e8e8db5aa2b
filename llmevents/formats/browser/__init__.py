"""Reads the histories that chat pages post. `web/` writes the other direction.

Anyone can post anything, so these readers make only text, thinking, calls, results, images and
files. They make no provider part and no file id, and all provider data is under "extra", which no
encoder reads. Each reply has the browser's format, so its thinking is sent to no provider.
"""
