"""The environment variables by which `watch` follows a process."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import attrs

VARIABLE = "LLMEVENTS_WATCH"
_SITE = str(Path(__file__).with_name("site"))


@attrs.frozen
class Following:
    """What each process is told.

    Attributes:
        port: Where the collector listens, on loopback.
        token: What a connection to it must begin with.
        is_critical: Whether a call that cannot be handed over must fail.
        urls: For each base-URL variable, its own value or `None`, and that of its proxy.
    """

    port: int
    token: str
    is_critical: bool
    urls: dict[str, list[str | None]]

    def applied_to(self, environment: Mapping[str, str]) -> dict[str, str]:
        """A base URL that the program has changed for its child is left alone."""
        own = dict(environment) | {VARIABLE: json.dumps(attrs.asdict(self))}
        paths = [path for path in own.get("PYTHONPATH", "").split(os.pathsep) if path != _SITE]
        own["PYTHONPATH"] = os.pathsep.join([_SITE, *(paths if any(paths) else [])])
        for name, (original, proxied) in self.urls.items():
            if proxied and own.get(name) == original:
                own[name] = proxied
        if any(own.get(name) for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")):
            exempt = own.get("no_proxy") or own.get("NO_PROXY") or ""
            if "127.0.0.1" not in exempt.split(",") and exempt != "*":
                own["no_proxy"] = own["NO_PROXY"] = f"{exempt},127.0.0.1".lstrip(",")
        return own

    def restore_urls(self) -> None:
        """Show this Python its own base URLs, while the programs that it starts get the proxies."""
        for name, (original, proxied) in self.urls.items():
            if proxied and os.environ.get(name) == proxied:
                if original is None:
                    del os.environ[name]
                else:
                    os.environ[name] = original
                os.putenv(name, proxied)
