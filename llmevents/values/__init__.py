"""Events, messages, requests and errors: their one JSON form, their content, and key masking."""
