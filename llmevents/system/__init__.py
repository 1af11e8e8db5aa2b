"""Forks, exit and threads."""
