"""Where a provider's requests go, and with which credentials."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit, urlunsplit

import attrs

from llmevents.client.providers import Provider
from llmevents.errors import ConfigError
from llmevents.masking import Masker, header_secrets, url_secrets

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[ -~\t]*")
_ANTHROPIC_VERSION = "2023-06-01"  # Anthropic still serves it, and gateways may know no other.


@attrs.frozen(repr=False)
class Endpoint:
    provider: str
    format: str
    base_url: str
    headers: dict[str, str]
    masker: Masker
    auth: Any

    def url(self, path: str, model: str) -> str:
        base = urlsplit(self.base_url)
        prefix = base.path.rstrip("/")
        if self.provider == "azure":
            prefix = _azure_prefix(prefix, "api-version" in base.query, model)
        elif self.format == "anthropic" and self.provider != "anthropic":
            prefix = prefix.removesuffix("/v1")  # The path brings its own.
        elif self.provider == "ollama" and self.format != "ollama":
            prefix = prefix.removesuffix("/v1") + "/v1"
        elif self.format == "gemini" and re.search(
            r"/v1\w*$|/v1\w*/(projects|publishers)/", prefix
        ):
            path = path[path.index("/", 1) :]  # The base URL has chosen the API version.
        path, _, query = path.partition("?")
        query = "&".join(filter(None, (base.query, query)))
        return urlunsplit((base.scheme, base.netloc, prefix + path, query, ""))


def _azure_prefix(prefix: str, versioned: bool, model: str) -> str:
    if prefix.endswith("/v1") or "/deployments/" in prefix:
        return prefix
    prefix = prefix.removesuffix("/openai")
    deployment = quote(model, safe="")
    return f"{prefix}/openai/deployments/{deployment}" if versioned else f"{prefix}/openai/v1"


def resolve(
    name: str,
    row: Provider,
    format: str,
    base_url: str | None,
    api_key: str | None,
    headers: Mapping[str, str],
    has_auth: bool,
) -> Endpoint:
    url = _base_url(name, row, base_url)
    own = {
        _checked_name(key): _checked(f"the {key} header", value) for key, value in headers.items()
    }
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
    sent = {header: value for header, value in sent.items() if header.lower() not in overridden}
    masker = Masker([key or "", *header_secrets(own.items()), *url_secrets(url)])
    auth = _signer(url) if name == "bedrock" and not (key or brings_own) else None
    return Endpoint(name, format, url, sent | own, masker, auth)


def _signer(url: str) -> Any:
    from llmevents.client.sigv4 import SigV4

    in_host = re.search(r"bedrock-runtime(?:-fips)?\.([a-z0-9-]+)\.", urlsplit(url).netloc)
    return SigV4(in_host[1] if in_host else _aws_region())


def _aws_region() -> str:
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not region:
        with contextlib.suppress(ImportError):
            from llmevents.client.sigv4 import configured_region

            region = configured_region()
    if not region or not re.fullmatch("[a-z0-9-]+", region):
        raise ConfigError("bedrock needs a region, such as us-east-1: set AWS_REGION")
    return region


def _with_ollama_defaults(host: str) -> str:
    """OLLAMA_HOST may lack its scheme, its port, or even its host."""
    if "://" in host:
        return host
    address, slash, path = host.partition("/")
    address = f"127.0.0.1{address}" if address.startswith(":") else address
    port = "" if re.search(r":\d+$", address) else ":11434"
    return f"http://{address}{port}{slash}{path}"


def _base_url(name: str, row: Provider, given: str | None) -> str:
    url = (given or os.environ.get(row.url_variable or "") or row.base_url or "").strip()
    if not url:
        variable = f", or set {row.url_variable}" if row.url_variable else ""
        raise ConfigError(f"{name} needs the server's address: pass base_url={variable}")
    if name == "ollama":
        url = _with_ollama_defaults(url)
    elif name == "bedrock" and url == row.base_url:
        url = url.format(region=_aws_region())
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", url):  # The URL is not quoted: it may hold a password.
        where = "base_url" if given else row.url_variable
        raise ConfigError(f"{where} must be a URL that starts with http:// or https://")
    return url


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
