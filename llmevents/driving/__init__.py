"""The parts of a stream: the pump, and the drivers that feed it from a thread or a loop."""
