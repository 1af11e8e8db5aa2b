"""Which fields of events and messages hold content, for code that must hide or change it."""

from llmevents.values.content import EMPTY, Kind, Private, Rule, rewrite, rules_of

__all__ = ["EMPTY", "Kind", "Private", "Rule", "rewrite", "rules_of"]
