"""Turns the `thinking` option into what a model takes, by the table in `models.py`.

A model that the table does not know gets the option as it was given.
"""

from llmevents.formats.models import Family, Setting, family_of, model_of
from llmevents.formats.target import Target
from llmevents.values.errors import ConfigError
from llmevents.values.request import Request

# These are the efforts in rising order, each with the budget that stands for it. The largest
# leaves room for an answer within the 32,000 output tokens of Claude Opus 4.1.
_BUDGETS = {
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 16384,
    "xhigh": 23552,
    "max": 23552,
}


def thinking_for(request: Request, target: Target) -> Setting:
    """The request's `thinking` option as the nearest setting that the model takes.

    Raises:
        ConfigError: The model takes nothing like it. The message says what it does take.
    """
    asked = False if request.thinking in (0, "none") else request.thinking
    family = family_of(target)
    if asked is None or family is None:
        return asked
    if asked is False:
        return _off(family, target)
    if not family.thinks and target.provider == "azure":
        target.warn(f"If the deployment {target.model} is what its name says, it cannot think.")
        return asked
    if not family.thinks:
        raise ConfigError(f"{target.model} cannot think: leave thinking= out, or pass False")
    if asked is True or asked == -1:  # Gemini's word for "as much as is needed" is a budget of -1.
        if not isinstance(family.on, str):
            return family.on
        asked = family.on
    if isinstance(asked, str):
        return _nearest(asked.lower(), family, target)
    if family.budgets is None:
        raise ConfigError(f"{target.model} takes no thinking budget: {_choices(family)}")
    return min(max(asked, family.budgets[0]), family.budgets[1])


def _off(family: Family, target: Target) -> Setting:
    if family.off is not None or not family.thinks:
        return family.off
    target.warn(f"{target.model} cannot turn thinking off, so it thinks as little as it can.")
    if family.efforts:
        return family.efforts.split()[0]
    return family.budgets[0] if family.budgets else None


def _nearest(effort: str, family: Family, target: Target) -> Setting:
    taken = family.efforts.split()
    if effort in taken:
        return effort
    if effort not in _BUDGETS or not (taken or family.budgets):
        raise ConfigError(f"{target.model} has no thinking effort {effort!r}: {_choices(family)}")
    if len(taken) < 2:
        return taken[0] if taken else _BUDGETS[effort]
    rank = list(_BUDGETS).index
    # Of two that are equally near, the greater is chosen.
    return min(reversed(taken), key=lambda other: abs(rank(other) - rank(effort)))


def _choices(family: Family) -> str:
    efforts = family.efforts.split() or (list(_BUDGETS) if family.budgets else [])
    choices = ["True", *(["False"] if family.off is not None else []), *(f'"{e}"' for e in efforts)]
    return f"thinking is {', '.join(choices)}{', or a token budget' if family.budgets else ''}"


def will_think(request: Request, target: Target) -> bool:
    """Whether a model that the table knows will think on this request."""
    if (family := family_of(target)) is None or not family.thinks:
        return False
    extra = request.extra_body
    reasoning = extra.get("reasoning")
    effort = (
        reasoning.get("effort") if isinstance(reasoning, dict) else extra.get("reasoning_effort")
    )
    asked = request.thinking if effort is None else effort
    if asked is None:
        return family.unasked
    return asked not in (0, "none") or family.off is not False


def temperature_for(request: Request, target: Target) -> float | None:
    """The temperature to send. The default is 1, so leaving that out changes nothing."""
    takes = model_of(target).temperature
    if request.temperature is None or takes == "any":
        return request.temperature
    if takes == "unless thinking" and not will_think(request, target):
        return request.temperature
    if request.temperature != 1:
        cure = "" if takes == "none" else ", or pass thinking=False"
        when = "" if takes == "none" else " while it thinks"
        if target.provider == "azure":
            cure += ". If the deployment is another model, put it in extra_body"
        raise ConfigError(f"{target.model} takes no temperature{when}: leave it out{cure}")
    return None
