"""Each module writes a scripted reply as one wire format would send it."""
