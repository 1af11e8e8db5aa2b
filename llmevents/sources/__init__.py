"""Where a stream's bytes come from."""
