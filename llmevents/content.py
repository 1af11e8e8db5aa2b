"""Which fields of events and messages hold content, for code that must hide or change it.

`rules_of(ToolRunProgress)` gives `{"delta": Rule(Kind.CONTENT)}`. This empties the content that is
directly in an event: `rewrite(event, lambda rule, value: EMPTY if rule.is_content else value)`.
"""

from llmevents.values.content import EMPTY, Kind, Private, Rule, rewrite, rules_of

__all__ = ["EMPTY", "Kind", "Private", "Rule", "rewrite", "rules_of"]
