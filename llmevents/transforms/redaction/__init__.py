"""Finding and replacing secrets, for the audit log and for the `Redact` transform."""
