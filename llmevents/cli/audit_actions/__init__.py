"""What `llmevents audit` does. A package, so that other commands do not pay to import it."""

KEY_VARIABLE = "LLMEVENTS_AUDIT_KEY"
