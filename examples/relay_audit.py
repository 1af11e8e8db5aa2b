"""A central audit writer: logs every relayed call, until Ctrl-C or SIGTERM.

usage: REDIS_URL=redis://host:6379 python examples/relay_audit.py FILE
"""

import logging
import os
import signal
import sys

from llmevents import Bus
from llmevents.audit import AuditLog
from llmevents.relay import RedisConsumer


def main(url: str, path: str) -> None:
    bus = Bus()
    consumer = RedisConsumer(url, "audit", bus=bus)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: consumer.stop())
    with AuditLog(path) as log, bus.subscribe(log):
        consumer.run()


if __name__ == "__main__":
    if len(sys.argv) != 2 or "REDIS_URL" not in os.environ:
        sys.exit(__doc__)
    logging.basicConfig(level=logging.INFO)
    main(os.environ["REDIS_URL"], sys.argv[1])
