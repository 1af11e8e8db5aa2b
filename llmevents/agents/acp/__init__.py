"""Drives a coding agent over the Agent Client Protocol, through the official package."""
