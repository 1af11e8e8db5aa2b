"""Carries events to other processes and machines, through Redis or Valkey."""

from llmevents.relay.cancellation import cancel
from llmevents.relay.connection import RelayError
from llmevents.relay.consumer import RedisConsumer
from llmevents.relay.decisions import decide
from llmevents.relay.follower import RedisFollower
from llmevents.relay.publisher import RedisPublisher

__all__ = ["RedisConsumer", "RedisFollower", "RedisPublisher", "RelayError", "cancel", "decide"]
