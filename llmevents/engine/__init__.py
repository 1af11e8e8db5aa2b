"""Turns the bytes of a reply into events, with no I/O."""
