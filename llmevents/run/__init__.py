"""Runs: a whole turn of the application's own loop, with its tools, as events."""
