"""Saves looking for a proxy where there is none, which would be a sixth of a short call's CPU."""

import os
import sys


def may_have_proxy() -> bool:
    """macOS and Windows also have proxies in their own settings."""
    if sys.platform in ("darwin", "win32"):
        return True
    return "_proxy\0" in "\0".join([*os.environ, ""]).lower()
