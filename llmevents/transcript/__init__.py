"""Turns events into turns."""
