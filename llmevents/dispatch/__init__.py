"""The parts of the bus: subscribers, their signals and their queues."""
