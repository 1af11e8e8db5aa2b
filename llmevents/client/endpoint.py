"""Where a provider's requests go, and with which credentials."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit, urlunsplit

import attrs

from llmevents.client.providers import Provider
from llmevents.values.errors import ConfigError, check_type
from llmevents.values.keys import mask_logs_of
from llmevents.values.masking import Masker, header_secrets, url_secrets

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[ -~\t]*")
_NAMES_GEMINI_VERSION = re.compile(r"/v1\w*$|/v1\w*/(projects|publishers)/")
_ANTHROPIC_VERSION = "2023-06-01"  # Anthropic still serves it, and gateways may know no other.


@attrs.frozen(repr=False)
class Endpoint:
    """A provider's address and credentials, as one client has resolved them."""

    provider: str
    row: Provider
    format: str
    base_url: str
    headers: dict[str, str]
    masker: Masker
    auth: Any

    def url(self, path: str, model: str) -> str:
        base = urlsplit(self.base_url)
        prefix = self.row.path_prefix(base, self.format, model)
        if self.format.startswith("gemini") and _NAMES_GEMINI_VERSION.search(prefix):
            path = path[path.index("/", 1) :]  # The base URL has chosen the API version.
        path, _, query = path.partition("?")
        prefix = prefix.removesuffix(path)  # People paste the whole URL of the endpoint.
        query = "&".join(filter(None, (base.query, query)))
        return urlunsplit((base.scheme, base.netloc, prefix + path, query, ""))

    def with_headers(self, headers: Mapping[str, str]) -> "Endpoint":
        """A copy for one call, with these headers on top and a masker of its own."""
        own, masker = _checked_headers(headers), self.masker.copy()
        masker.add(header_secrets(own.items()))
        return attrs.evolve(self, headers=_overlaid(self.headers, own), masker=masker)


def resolve(
    name: str,
    row: Provider,
    format: str,
    base_url: str | None,
    api_key: str | None,
    headers: Mapping[str, str],
    has_auth: bool,
) -> Endpoint:
    """Combine a provider's row, the client's arguments and the environment."""
    if format == "anthropic" and row.anthropic_url:
        row = attrs.evolve(row, base_url=row.anthropic_url)
    url = _base_url(name, row, base_url)
    own = _checked_headers(headers)
    overridden = {key.lower() for key in own}
    brings_own = has_auth or bool(overridden & {"authorization", row.key_header.lower()})
    key, variable = api_key, "api_key"
    if key is None and not brings_own:
        variable = next((v for v in row.key_variables if os.environ.get(v, "").strip()), "")
        key = os.environ.get(variable)
    key = None if key is None else _checked(variable, key)
    if row.needs_key and not (key or brings_own):
        variables = " or ".join(row.key_variables)
        raise ConfigError(f"{name} needs a key: set {variables}, or pass api_key=")

    sent = {"Content-Type": "application/json", "User-Agent": "llmevents"}
    if format == "anthropic":
        sent["anthropic-version"] = _ANTHROPIC_VERSION
    if key and (row.key_header == "Authorization" or variable.endswith("_AUTH_TOKEN")):
        sent["Authorization"] = f"Bearer {key}"
    elif key:
        sent[row.key_header] = key
    if key and format == "anthropic" and row.key_header == "api-key":
        sent["x-api-key"] = key  # Foundry reads only this one, and gateways may read the other.
    masker = Masker([key or "", *header_secrets(own.items()), *url_secrets(url)])
    if any(url_secrets(url)):
        mask_logs_of("urllib3.connectionpool")  # It logs each URL, with its query.
    auth = None if key or brings_own else row.keyless_auth(url)
    return Endpoint(name, row, format, url, _overlaid(sent, own), masker, auth)


def _base_url(name: str, row: Provider, given: str | None) -> str:
    check_type("base_url", given or "", str, "a string")
    url = (given or os.environ.get(row.url_variable or "") or row.base_url or "").strip()
    if not url:
        variable = f", or set {row.url_variable}" if row.url_variable else ""
        raise ConfigError(f"{name} needs the server's address: pass base_url={variable}")
    url = row.complete_url(url)
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", url):  # The URL is not quoted: it may hold a password.
        where = "base_url" if given else row.url_variable
        raise ConfigError(f"{where} must be a URL that starts with http:// or https://")
    return url


def _overlaid(headers: dict[str, str], own: dict[str, str]) -> dict[str, str]:
    replaced = {name.lower() for name in own}
    return {name: value for name, value in headers.items() if name.lower() not in replaced} | own


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise ConfigError(f"headers must be a dict, not {type(headers).__name__}")
    return {_checked_name(k): _checked(f"the {k} header", value) for k, value in headers.items()}


def _checked_name(name: str) -> str:
    if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
        raise ConfigError("headers= has a name that HTTP does not allow")
    return name


def _checked(what: str, value: object) -> str:
    """Checked here because `requests` would quote a bad value, key and all, in its error."""
    if not isinstance(value, str):
        raise ConfigError(f"{what} must be a string, not {type(value).__name__}")
    if not _HEADER_VALUE.fullmatch(value.strip()):
        raise ConfigError(f"{what} holds a line break or a non-ASCII character. Copy it again")
    return value.strip()
