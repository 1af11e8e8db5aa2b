"""What some providers need beyond plain data: the functions that their rows in the table name."""

import contextlib
import os
import re
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from llmevents.values.errors import ConfigError

BEDROCK_URL = "https://bedrock-runtime.{region}.amazonaws.com"
BEDROCK_MANTLE_URL = "https://bedrock-mantle.{region}.api.aws"
VERTEX_URL = "https://aiplatform.googleapis.com"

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
    """The base URL may be a resource's, a deployment's, Foundry's, or any endpoint's whole URL."""
    prefix = re.sub(r"/(chat/completions|responses|v1/messages)$", "", base.path.rstrip("/"))
    root = re.sub(r"/(openai(/v1|/deployments/[^/]+)?|anthropic(/v1)?|models)$", "", prefix)
    if format == "anthropic":
        return f"{root}/anthropic"
    is_chat, versioned = format == "openai-chat", "api-version" in base.query
    if prefix.endswith("/v1") or (is_chat and re.search(r"/deployments/|/models$", prefix)):
        return prefix
    if not versioned:
        return f"{root}/openai/v1"
    # With an `api-version`, only Chat Completions has the deployment's name in its path.
    return f"{root}/openai/deployments/{quote(model, safe='')}" if is_chat else f"{root}/openai"


def azure_deployment(url: str) -> tuple[str, str | None]:
    """Split a URL for Chat Completions into the resource's, and the deployment if it names one."""
    base = urlsplit(url)
    path, _, deployment = base.path.partition("/openai/deployments/")
    query = "&".join(each for each in base.query.split("&") if not each.startswith("api-version="))
    return base._replace(path=path, query=query).geturl(), unquote(deployment.split("/")[0]) or None


def bedrock_prefix(base: SplitResult, format: str, model: str) -> str:
    """Other makers' formats each have a path of their own, which the base URL may have already."""
    prefix = usual_prefix(base, format, model)
    if format == "anthropic":
        return prefix.removesuffix("/anthropic") + "/anthropic"
    if format.startswith("openai") and not prefix.endswith("/v1"):
        return prefix.removesuffix("/openai") + "/openai/v1"
    return prefix


def vertex_prefix(base: SplitResult, format: str, model: str) -> str:
    """A model is under its publisher, unless its name is a path already, as a tuned model's is."""
    prefix = re.sub(r"/publishers/.*", "", base.path.rstrip("/")) or "/v1"
    if format == "gemini" and model.startswith("projects/"):
        return prefix.partition("/projects/")[0]
    is_path = model.startswith(("publishers/", "endpoints/"))
    return f"{prefix}/publishers/google" if format == "gemini" and not is_path else prefix


def vertex_url(url: str) -> str:
    """Fill in the project and the location from the environment, unless the URL has them."""
    project = _first_set("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")
    location = _first_set("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION") or "global"
    if not re.fullmatch("[a-z0-9-]+", location):
        raise ConfigError("GOOGLE_CLOUD_LOCATION must be a location, such as us-east5 or global")
    if url == VERTEX_URL and not project:
        raise ConfigError("vertex needs a project: set GOOGLE_CLOUD_PROJECT, or pass base_url=")
    if url == VERTEX_URL and location in ("us", "eu"):
        url = f"https://aiplatform.{location}.rep.googleapis.com"
    elif url == VERTEX_URL and location != "global":
        url = f"https://{location}-aiplatform.googleapis.com"
    address, mark, query = url.partition("?")
    if not project or re.search("/(projects|publishers)/", address):
        return url
    address = address.rstrip("/")
    version = "" if re.search(r"/v1\w*$", address) else "/v1"
    return (
        f"{address}{version}/projects/{quote(project, safe=':')}/locations/{location}{mark}{query}"
    )


def _first_set(*variables: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), "")


def ollama_url(host: str) -> str:
    """OLLAMA_HOST may lack its scheme, its port, or even its host."""
    if "://" in host:
        return host
    address, slash, path = host.partition("/")
    address = f"127.0.0.1{address}" if address.startswith(":") else address
    port = "" if re.search(r":\d+$", address) else ":11434"
    return f"http://{address}{port}{slash}{path}"


def bedrock_url(url: str) -> str:
    return url.format(region=_aws_region()) if url in (BEDROCK_URL, BEDROCK_MANTLE_URL) else url


def aws_signer(url: str) -> Any:
    from llmevents.client.sigv4 import SigV4

    host = urlsplit(url).netloc
    in_host = re.search(r"bedrock-(?:runtime|mantle)(?:-fips)?\.([a-z0-9-]+)\.", host)
    service = "bedrock-mantle" if "bedrock-mantle" in host else "bedrock"
    return SigV4(in_host[1] if in_host else _aws_region(), service)


def _aws_region() -> str:
    region: str | None = _first_set("AWS_REGION", "AWS_DEFAULT_REGION")
    if not region:
        with contextlib.suppress(ImportError):
            from llmevents.client.sigv4 import configured_region

            region = configured_region()
    if not region or not re.fullmatch("[a-z0-9-]+", region):
        raise ConfigError("bedrock needs a region, such as us-east-1: set AWS_REGION")
    return region
