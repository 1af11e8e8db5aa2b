"""Has all workers write one audit log, with every call's ending, also when the server is stopped.

gunicorn --config gunicorn_config.py --preload --workers 4 --threads 8 wsgi:app
"""

import contextlib
import signal
import threading
from typing import Any

from llmevents.audit import AuditLog

at_worker_exit = contextlib.ExitStack()


def post_worker_init(worker: Any) -> None:
    from wsgi import client

    log = at_worker_exit.enter_context(AuditLog("audit.jsonl"))
    at_worker_exit.enter_context(client.bus.subscribe(log))
    at_worker_exit.enter_context(client)

    def stop(*signal_arguments: object) -> None:
        # gunicorn waits for open requests, and then kills the worker. So end the calls before that.
        worker.handle_exit(*signal_arguments)
        timer = threading.Timer(worker.cfg.graceful_timeout / 3, client.close)
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, stop)


def worker_exit(server: Any, worker: Any) -> None:
    at_worker_exit.close()  # The client first, and the log last.
