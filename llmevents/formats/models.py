"""The table of model families, which turns the `thinking` option into what a model takes.

The table is searched from the top, and the first row for the host whose pattern is found in the
model's name applies. Each maker's last row is its newest behaviour, so a model that was released
after this table was written gets that. A name that no row knows, such as a deployment's or a local
model's, gets the option as it was given. So does a model behind a gateway, which converts it.
"""

import functools
import re

import attrs

from llmevents.formats.target import Target
from llmevents.values.errors import ConfigError
from llmevents.values.request import Request

# `True` is on, `False` is off, a string is an effort, and an integer a budget. `None` is not sent.
Setting = bool | int | str | None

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
_ANY_BUDGET = (1, 2**31)


@attrs.frozen
class Family:
    """What the models of one family take.

    Attributes:
        efforts: The efforts, in rising order, with spaces between them.
        budgets: The least and the greatest token budget, or `None` if they take none.
        on: What `True` stands for.
        off: What `False` stands for, or `None` if they always think.
        thinks: Whether they can think at all.
    """

    efforts: str = ""
    budgets: tuple[int, int] | None = attrs.field(default=None, kw_only=True)
    on: Setting = attrs.field(default="medium", kw_only=True)
    off: Setting = attrs.field(default=None, kw_only=True)
    thinks: bool = attrs.field(default=True, kw_only=True)


_NEVER = Family(thinks=False)
_NO_CONTROL = Family(on=None)
_THREE, _FOUR, _FIVE = "low medium high", "low medium high xhigh", "low medium high xhigh max"
_CLAUDE_BUDGET = (1024, 2**31)
_CLAUDE, _OPENAI = "anthropic bedrock", "openai openai-chat azure bedrock"

# Each row has the hosts, a pattern for the model's name, and the family.
_TABLE = [
    (_CLAUDE, r"claude-3(?![-.]7)", _NEVER),
    (
        _CLAUDE,
        r"claude-\w+-4[-.]6\b",
        Family(f"{_THREE} max", budgets=_CLAUDE_BUDGET, on=True, off=False),
    ),
    (
        _CLAUDE,
        r"claude-(\w+-)?[34](?![-.][7-9]\b)|claude-3[-.]7",
        Family(budgets=_CLAUDE_BUDGET, off=False),
    ),
    (
        _CLAUDE,
        r"claude-(haiku|opus-4|(opus|sonnet)-5(?![-.]\d\b))",
        Family(_FIVE, on=True, off=False),
    ),
    (_CLAUDE, r"claude-sonnet", Family(_FIVE, on=True, off="between_tools")),
    (_CLAUDE, r"claude-mythos-preview", Family(f"{_THREE} max", budgets=_CLAUDE_BUDGET, on=True)),
    (_CLAUDE, r"claude-", Family(_FIVE, on=True)),
    (_OPENAI, r"gpt-(3|4|5-chat)", _NEVER),
    (_OPENAI, r"^o[134]\b", Family(_THREE)),
    (_OPENAI, r"gpt-5\.\d-chat", Family("medium")),
    (_OPENAI, r"gpt-5-pro", Family("high")),
    (_OPENAI, r"gpt-5\.\d-pro", Family("medium high xhigh")),
    (_OPENAI, r"gpt-5(\.1)?-codex", Family(_FOUR)),
    (_OPENAI, r"gpt-5(?!\.)", Family(f"minimal {_THREE}", off="minimal")),
    (_OPENAI, r"gpt-5\.1", Family(_THREE, off=False)),
    (_OPENAI, r"gpt-5\.[2-5]", Family(_FOUR, off=False)),
    (_OPENAI, r"gpt-(5|6-sol|6-luna|6\.1-terra)", Family(_FIVE, off=False)),
    (_OPENAI, r"gpt-\d", Family(_FIVE)),
    ("gemini", r"gemini-(1|2\.0)|gemma-[23]", _NEVER),
    ("gemini", r"gemini-2\.5-pro", Family(budgets=(128, 32768), on=-1)),
    ("gemini", r"gemini-2\.5-flash-lite", Family(budgets=(512, 24576), on=-1, off=False)),
    ("gemini", r"gemini-2\.5", Family(budgets=(1, 24576), on=-1, off=False)),
    ("gemini", r"gemma-|flash-lite-image", Family("minimal high", off="minimal")),
    ("gemini", r"nano-banana", Family("minimal high", on=True, off="minimal")),
    ("gemini", r"gemini-3-pro", Family("low high", budgets=_ANY_BUDGET, on=True)),
    ("gemini", r"flash-lite", Family(f"minimal {_THREE}", budgets=_ANY_BUDGET, off="minimal")),
    (
        "gemini",
        r"gemini-3(\.[1-6])?-flash",
        Family(f"minimal {_THREE}", budgets=_ANY_BUDGET, on=True, off="minimal"),
    ),
    ("gemini", r"gemini-4-(hydrogen|neon)", Family(_FOUR, budgets=_ANY_BUDGET, on=True)),
    ("gemini", r"gemini-", Family(_THREE, budgets=_ANY_BUDGET, on=True)),
    ("xai", r"grok-3-mini", Family("low high")),
    ("xai", r"grok-(2|4(-0709|-latest)?$|4\.20|code)", _NO_CONTROL),
    ("xai", r"grok-(3|4-|4\.3|latest)", Family(_THREE, off=False)),
    ("xai bedrock", r"grok-", Family(_THREE)),
    ("groq bedrock", r"gpt-oss", Family(_THREE)),
    ("groq", r"qwen3", Family("default", off=False)),
    ("groq bedrock", r"deepseek.r1", _NO_CONTROL),
    ("groq bedrock", r"llama|nova-(micro|lite|pro|premier)", _NEVER),
    ("mistral", r"mistral-(small|medium)|magistral", Family("high", off=False)),
    ("mistral", r"(mini|code|dev)stral|(pix|vox)tral|mistral-large-2[45]", _NEVER),
    ("mistral", r"mistral-large", Family(_THREE)),
    ("bedrock", r"qwen", Family("low high", off=False)),
    ("bedrock", r"nova-", Family(_THREE, off=False)),
    ("bedrock", r"deepseek", Family("high", off=False)),
    ("ollama", r"", Family(_THREE, on=True, off=False)),
]


def family_of(target: Target) -> Family | None:
    # Many hosts speak OpenAI's formats, each for its own models. Any other format names the host.
    host = target.provider if target.format.startswith("openai") else target.format
    return _find_family(host, target.model.lower())


@functools.lru_cache(maxsize=256)
def _find_family(host: str, name: str) -> Family | None:
    rows = (f for hosts, pattern, f in _TABLE if host in hosts.split() and re.search(pattern, name))
    return next(rows, None)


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
