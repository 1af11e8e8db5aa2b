"""Calls providers over `requests`."""
