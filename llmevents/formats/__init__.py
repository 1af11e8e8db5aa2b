"""One package per wire format. `registry.py` lists them."""
