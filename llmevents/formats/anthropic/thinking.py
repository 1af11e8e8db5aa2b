"""Claude's thinking fields, and the token limit that they need. Bedrock uses them too."""

from llmevents.formats.encoding import forces_tool
from llmevents.formats.models import family_of, model_of
from llmevents.formats.target import Target
from llmevents.formats.thinking import thinking_for
from llmevents.values.errors import ConfigError
from llmevents.values.jsonvalue import Json
from llmevents.values.request import Request

# The API requires `max_tokens`, which counts thinking. This much is left for the answer.
DEFAULT_MAX_TOKENS = 8192
# `True` leaves the effort to the model, whose default is "high".
_MAX_TOKENS_BY_EFFORT = {"medium": 16000, "high": 32000, True: 32000, "xhigh": 64000, "max": 64000}
_MIN_BUDGET = 1024


def thinking_fields(request: Request, target: Target) -> Json:
    """Return `max_tokens`, and `thinking` and `output_config` if the option calls for them."""
    if forces_tool(request) and not model_of(target).forces_tools:
        raise ConfigError(
            f'{target.model} cannot be forced to call a tool: pass tool_choice="auto" and ask for '
            "the call in the prompt, or use output= for structured data"
        )
    thinking = thinking_for(request, target)
    if type(thinking) is int:
        budget = _fit_budget(thinking, request, target) if family_of(target) else thinking
        return {
            "max_tokens": request.max_tokens or DEFAULT_MAX_TOKENS + budget,
            "thinking": {"type": "enabled", "budget_tokens": budget},
        }
    default = _MAX_TOKENS_BY_EFFORT.get(thinking, DEFAULT_MAX_TOKENS)
    fields: Json = {"max_tokens": default if request.max_tokens is None else request.max_tokens}
    if thinking is None:
        return fields
    if thinking in (False, "between_tools"):
        return fields | {"thinking": {"type": thinking or "disabled"}}
    # The newest models send no thinking text unless it is asked for.
    fields["thinking"] = {"type": "adaptive", "display": "summarized"}
    return fields if thinking is True else fields | {"output_config": {"effort": thinking}}


def _fit_budget(budget: int, request: Request, target: Target) -> int:
    if forces_tool(request):
        raise ConfigError(
            f"{target.model} cannot be forced to call a tool while it thinks on a budget: "
            'pass thinking=False, or tool_choice="auto"'
        )
    limit = request.max_tokens
    is_explicit = type(request.thinking) is int
    if limit and not is_explicit:
        budget = max(min(budget, limit // 2), _MIN_BUDGET)
    # With tools and interleaved thinking, a budget is for the whole turn and may exceed the limit.
    if limit and budget >= limit and not (is_explicit and request.tools):
        raise ConfigError(
            f"{target.model} thinks within max_tokens, so that must be more than the thinking "
            f"budget of {budget}, and is {limit}"
        )
    return budget
