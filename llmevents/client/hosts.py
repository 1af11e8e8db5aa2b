"""What some providers need beyond plain data: the functions that their rows in the table name."""

import contextlib
import os
import re
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

from llmevents.errors import ConfigError

BEDROCK_URL = "https://bedrock-runtime.{region}.amazonaws.com"

# Each `*_prefix` function gives the part of a request's path that goes before the format's own.


def given_prefix(base: SplitResult, format: str, model: str) -> str:
    return base.path.rstrip("/")


def usual_prefix(base: SplitResult, format: str, model: str) -> str:
    """A base URL often ends in `/v1`, which the path of Anthropic's format has already."""
    prefix = base.path.rstrip("/")
    return prefix.removesuffix("/v1") if format == "anthropic" else prefix


def ollama_prefix(base: SplitResult, format: str, model: str) -> str:
    """Ollama serves OpenAI's formats under `/v1`."""
    prefix = usual_prefix(base, format, model)
    return prefix if format in ("ollama", "anthropic") else prefix.removesuffix("/v1") + "/v1"


def azure_prefix(base: SplitResult, format: str, model: str) -> str:
    """With an `api-version` in the query, Azure wants the deployment's name in the path."""
    prefix = base.path.rstrip("/")
    if prefix.endswith("/v1") or "/deployments/" in prefix:
        return prefix
    prefix = prefix.removesuffix("/openai") + "/openai"
    versioned = "api-version" in base.query
    return f"{prefix}/deployments/{quote(model, safe='')}" if versioned else f"{prefix}/v1"


def ollama_url(host: str) -> str:
    """OLLAMA_HOST may lack its scheme, its port, or even its host."""
    if "://" in host:
        return host
    address, slash, path = host.partition("/")
    address = f"127.0.0.1{address}" if address.startswith(":") else address
    port = "" if re.search(r":\d+$", address) else ":11434"
    return f"http://{address}{port}{slash}{path}"


def bedrock_url(url: str) -> str:
    return url.format(region=_aws_region()) if url == BEDROCK_URL else url


def aws_signer(url: str) -> Any:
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
