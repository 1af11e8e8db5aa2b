"""Adapts the schemas of tools and of output to a provider, by the table of what each one takes.

`loosen.py` rewrites what would be refused. For a schema that the provider is to enforce,
`strict.py` then narrows it to the provider's strict form.
"""

import re

import attrs

from llmevents.formats.models import model_of
from llmevents.formats.schemas.loosen import Takes, as_object, loosen
from llmevents.formats.schemas.nodes import DEFINITIONS, recursive_references, types_of, walk
from llmevents.formats.schemas.strict import SHAPES, NotEnforceableError, restrict
from llmevents.formats.target import Target
from llmevents.values.errors import ConfigError
from llmevents.values.jsonvalue import Json, dumps
from llmevents.values.request import Request, Tool

_SHARED = SHAPES | {"title", "description", "required", "additionalProperties", "format"}
_SHARED |= {"properties", "items", *DEFINITIONS}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"}
_CLAUDE = Takes(enum_with_types=False, names=re.compile(r"[A-Za-z0-9_.-]{1,64}"), enforced=_SHARED)
_TAKES = {
    "claude": _CLAUDE,
    "bedrock": attrs.evolve(_CLAUDE, names=None),
    "nova": attrs.evolve(_CLAUDE, names=None, references="inline", bare_top=True),
    "openai": Takes(
        refuses=("propertyNames",),
        lookaround=False,
        enforced=(_SHARED - {"allOf"}) | _BOUNDS | {"pattern", "multipleOf"},
        requires_all=True,
    ),
    "gemini": Takes(references="alone"),
    "gemini-interactions": Takes(references="alone"),
    "ollama": Takes(lookaround=False, references="inline"),
    # These servers compile any schema to a grammar, and a grammar cannot look around.
    "local": Takes(lookaround=False),
}
# In one request, Claude refuses more optional fields than the first number, and may fail from the
# second.
_MOST_OPTIONAL, _RISKY_OPTIONAL = 24, 11
_MOST_STRICT_TOOLS = 20


def _takes(target: Target) -> Takes:
    if target.format == "bedrock":
        model = target.model.lower()
        return _TAKES["nova" if "nova" in model else "claude" if "claude" in model else "bedrock"]
    if target.format.startswith("openai"):
        return _TAKES["openai" if target.dialect.closed_schemas else "local"]
    return _TAKES["claude" if target.format == "anthropic" else target.format]


def name_of(schema: Json) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", str(schema.get("title") or "output"))[:64]


def for_tool(tool: Tool, target: Target) -> Tool:
    """The tool with parameters that the provider takes. Raises `ConfigError` if there are none."""
    takes, what = _takes(target), f"the tool {tool.name!r}"
    if "type" in tool.parameters and "object" not in types_of(tool.parameters):
        raise ConfigError(f"the parameters of {what} must be an object: make the value a field")
    is_enforced = bool(tool.strict and takes.enforced)
    try:
        schema, lost = as_object(tool.parameters, is_closed=is_enforced)
        schema = loosen(schema, takes)
    except RecursionError:
        raise ConfigError(f"the references of {what} are nested too deeply") from None
    for name in schema["properties"] if takes.names else ():
        if takes.names and not takes.names.fullmatch(name):
            raise ConfigError(
                f"{target.provider} cannot take {what}: rename its argument {name!r:.80} to at "
                "most 64 letters, digits, dots, dashes and underscores"
            )
    if is_enforced and takes.requires_all and _has_fields_to_choose(schema, lost):
        raise ConfigError(
            f"{target.provider} cannot take {what} as strict: it is a choice between objects. "
            "Make the choice a field, or leave strict= out"
        )
    if is_enforced:
        schema = _enforced(schema, target, f"{what} as strict", "or leave strict= out")
    elif takes.bare_top:
        kept = ("type", "properties", "required", *DEFINITIONS)
        lost |= {k: v for k, v in schema.items() if k not in (*kept, "title")}
        schema = {key: value for key, value in schema.items() if key in kept}
    if '"$ref"' in dumps(lost):  # Its definitions may have been written out and removed.
        lost |= {k: v for k, v in tool.parameters.items() if k in DEFINITIONS and k not in schema}
    note = f"\n\nThe arguments must also fit: {dumps(lost)}" if lost else ""
    return attrs.evolve(
        tool, description=f"{tool.description}{note}".lstrip("\n"), parameters=schema
    )


def for_output(schema: Json, target: Target) -> Json:
    """An output schema, for any format but OpenAI's."""
    takes = _takes(target)
    # Ollama follows the references of an output schema, although not those of a tool's.
    schema = loosen(
        schema, attrs.evolve(takes, references="any") if target.format == "ollama" else takes
    )
    if takes.enforced is None:
        return schema
    return _enforced(schema, target, "the output schema", "or ask for the JSON in the prompt")


def for_openai(request: Request, target: Target) -> Json:
    """The name, schema and `strict` flag. A schema that has no strict form is sent without it."""
    schema, name = request.output, name_of(request.output or {})
    assert schema is not None
    if target.dialect.schemas == "object":
        if schema.get("type") != "object":
            raise ConfigError(
                f"{target.provider} takes an output schema only for an object: "
                "make the value a field of one"
            )
        merged, lost = as_object(schema, is_closed=True)
        if lost:
            note = f"{merged.get('description', '')} {dumps(lost)}".lstrip()
            schema = merged | {"description": note}
            if _has_fields_to_choose(merged, lost):
                return {"name": name, "schema": loosen(schema, _takes(target)), "strict": False}
    schema = loosen(schema, _takes(target))
    try:
        strict = restrict(schema, _TAKES["openai"].enforced or SHAPES, "#", require_all=True)
    except NotEnforceableError:
        return {"name": name, "schema": schema, "strict": False}
    # The other hosts of these formats enforce any schema, so they lose none of its constraints.
    sent = strict if target.dialect.closed_schemas else schema
    return {"name": name, "schema": sent, "strict": sent == strict}


def _enforced(schema: Json, target: Target, what: str, instead: str) -> Json:
    takes = _takes(target)
    if {target.format, target.provider} & set(model_of(target).no_schemas_on):
        raise ConfigError(
            f"{target.model} on {target.provider} cannot take {what}, since it enforces no "
            f"schemas: choose another model, {instead}"
        )
    try:
        strict = restrict(schema, takes.enforced or SHAPES, "#", require_all=takes.requires_all)
        if not takes.requires_all and recursive_references(strict):
            raise NotEnforceableError("it is recursive")
    except NotEnforceableError as error:
        raise ConfigError(
            f"{target.provider} cannot take {what}: {error}. Change it, {instead}"
        ) from None
    return strict


def _has_fields_to_choose(merged: Json, lost: Json) -> bool:
    """Whether requiring all of a merged choice's fields might leave no valid value."""
    is_choice = bool(lost.keys() & {"anyOf", "oneOf", "if", "not"})
    return is_choice and bool(merged["properties"].keys() - merged.get("required", ()))


def check_together(request: Request, target: Target) -> None:
    """Claude's limits are on all the enforced schemas of a request."""
    if (takes := _takes(target)).enforced is None or takes.requires_all:
        return
    enforced = [tool.parameters for tool in request.tools if isinstance(tool, Tool) and tool.strict]
    if len(enforced) > _MOST_STRICT_TOOLS and "claude" in target.model.lower():
        raise ConfigError(
            f"Claude takes {_MOST_STRICT_TOOLS} strict tools, not {len(enforced)}: "
            "leave strict= out of some"
        )
    nodes = [node for schema in (*enforced, request.output) for node in walk(schema)]
    objects = [node for node in nodes if isinstance(node.get("properties"), dict)]
    optional = sum(
        len(node["properties"].keys() - (node.get("required") or ())) for node in objects
    )
    if optional > _MOST_OPTIONAL:
        raise ConfigError(
            f"{target.provider} cannot take {optional} optional fields in the output schema and "
            f"the strict tools together. Require some, so that {_MOST_OPTIONAL} are left at most"
        )
    if optional >= _RISKY_OPTIONAL:
        target.warn(f"Claude may fail to compile schemas with {optional} optional fields.")
