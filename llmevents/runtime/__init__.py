"""Drives streams and runs, each on a scope that cancels and ends it."""
