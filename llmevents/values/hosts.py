"""Lists of servers that an application names, such as `["*.azure.com", "localhost:8080"]`."""

from collections.abc import Iterable
from fnmatch import fnmatch
from urllib.parse import urlsplit

from llmevents.values.errors import ConfigError


class Hosts:
    """`server in hosts` takes a host with or without its port. `keyword` is for the error."""

    def __init__(self, keyword: str, given: str | Iterable[str]) -> None:
        names = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        if not all(isinstance(name, str) and name and "/" not in name for name in names):
            raise ConfigError(
                f'{keyword} are names such as "api.example.com" or "localhost:8080", not URLs'
            )
        self._patterns = [_escaped(name.lower()) for name in names]

    def __contains__(self, server: str) -> bool:
        host = urlsplit(f"//{server}").hostname or ""
        names = server.lower(), host, f"[{host}]" if ":" in host else host
        return any(fnmatch(name, pattern) for pattern in self._patterns for name in names)


def _escaped(pattern: str) -> str:
    """`fnmatch` would read the brackets round an IPv6 address as a set of characters."""
    is_ipv6 = pattern.startswith("[") and ":" in pattern.partition("]")[0]
    return f"[[]{pattern[1:]}" if is_ipv6 else pattern
