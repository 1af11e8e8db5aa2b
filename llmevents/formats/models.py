"""The one table of facts about models. To add a model, add a row.

The table is searched from the top, and the first row for the host whose pattern is found in the
model's name applies. Each maker's last row is its newest behaviour, so a model that is newer than
the table gets that. A name that no row knows, such as a deployment's or a local model's, has its
request sent as it was given. So does a model behind a gateway, which converts it.
"""

import functools
import re
from typing import Literal

import attrs

from llmevents.formats.target import Target

# `True` is on, `False` is off, a string is an effort, and an integer a budget. `None` is not sent.
Setting = bool | int | str | None


@attrs.frozen
class Family:
    """The thinking settings that some models take.

    Attributes:
        efforts: The efforts, in rising order, with spaces between them.
        budgets: The least and the greatest token budget, or `None` if they take none.
        on: What `True` stands for.
        off: What `False` stands for, or `None` if they always think.
        thinks: Whether they can think at all.
        unasked: Whether they think if the request does not say. Only OpenAI's rows need it.
    """

    efforts: str = ""
    budgets: tuple[int, int] | None = attrs.field(default=None, kw_only=True)
    on: Setting = attrs.field(default="medium", kw_only=True)
    off: Setting = attrs.field(default=None, kw_only=True)
    thinks: bool = attrs.field(default=True, kw_only=True)
    unasked: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class Model:
    """One row of the table.

    Attributes:
        hosts: The providers or formats that it is for, with spaces between them.
        pattern: It is searched for in the model's name, in lower case.
        source: Where the facts are from.
        thinking: Its thinking settings. Without them, the option is sent as it was given.
        temperature: When it takes a temperature.
        chat: What it takes over Chat Completions. "tools unless thinking" and "nothing" send the
            other calls to the Responses API.
        forces_tools: Whether it can be made to call a tool.
        system_turns: Whether it takes system messages inside a conversation, in Anthropic's format.
        only_toolsets: Whether it has computer use only as a toolset.
        no_schemas_on: The formats in which it takes neither an output schema nor a strict tool.
        cache_breakpoints: Whether it takes `prompt_cache_breakpoint`.
        template_switch: A second name under which its chat template reads `enable_thinking`.
        max_stops: The most stop sequences that it takes on Bedrock.
        call_id: The pattern for its tool call ids on Bedrock, if that is stricter than Bedrock's.
    """

    hosts: str
    pattern: str
    source: str
    thinking: Family | None = None
    temperature: Literal["any", "unless thinking", "none"] = "any"
    chat: Literal["anything", "tools unless thinking", "nothing"] = "anything"
    forces_tools: bool = True
    system_turns: bool = False
    only_toolsets: bool = False
    no_schemas_on: tuple[str, ...] = ()
    cache_breakpoints: bool = False
    template_switch: str | None = None
    max_stops: int | None = None
    call_id: str | None = None


# Each of these packages has its table in `src/*-model-catalog.ts`.
_BY_ANTHROPIC = "@ai-sdk/anthropic 4.0.119 and @ai-sdk/amazon-bedrock 5.0.152"
_BY_OPENAI, _BY_GOOGLE = "@ai-sdk/openai 4.0.133", "@ai-sdk/google 4.0.137"
_BY_XAI, _BY_MISTRAL = "@ai-sdk/xai 5.0.43", "@ai-sdk/mistral 4.0.93"
_BY_BEDROCK, _BY_GROQ = "@ai-sdk/amazon-bedrock 5.0.152", "Groq's documentation of reasoning"
_BY_OLLAMA, _BY_TEMPLATE = "Ollama's documentation of thinking", "the models' chat templates"

_NEVER = Family(thinks=False)
_NO_CONTROL = Family(on=None)
_THREE, _FOUR, _FIVE = "low medium high", "low medium high xhigh", "low medium high xhigh max"
_ANY_BUDGET, _CLAUDE_BUDGET = (1, 2**31), (1024, 2**31)
_ON_BUDGET = Family(budgets=_CLAUDE_BUDGET, off=False)
_ADAPTIVE, _ALWAYS = Family(_FIVE, on=True, off=False), Family(_FIVE, on=True)
_UNLESS: Literal["unless thinking"] = "unless thinking"
_TOOLS: Literal["tools unless thinking"] = "tools unless thinking"
_NOWHERE, _BEDROCK = ("anthropic", "bedrock"), ("bedrock",)

_claude = functools.partial(Model, "anthropic bedrock", source=_BY_ANTHROPIC)
_claude_5 = functools.partial(_claude, temperature="none", system_turns=True)
_gpt = functools.partial(
    Model, "openai openai-chat azure bedrock", source=_BY_OPENAI, temperature="none"
)
_gemini = functools.partial(Model, "gemini", source=_BY_GOOGLE)

TABLE = [
    _claude(r"claude-3(?![-.]7)", thinking=_NEVER, no_schemas_on=_NOWHERE),
    _claude(
        r"claude-3[-.]7|claude-\w+-4([-.]0\b|[-@]20|$)",
        thinking=_ON_BUDGET,
        temperature=_UNLESS,
        no_schemas_on=_NOWHERE,
    ),
    _claude(
        r"claude-\w+-4[-.]6\b",
        thinking=Family(f"{_THREE} max", budgets=_CLAUDE_BUDGET, on=True, off=False),
        temperature=_UNLESS,
    ),
    _claude(r"claude-(\w+-)?[34](?![-.][7-9]\b)", thinking=_ON_BUDGET, temperature=_UNLESS),
    _claude(r"claude-opus-4[-.]7", thinking=_ADAPTIVE, temperature="none", no_schemas_on=_BEDROCK),
    _claude_5(r"claude-opus-4", thinking=_ADAPTIVE, no_schemas_on=_BEDROCK),
    _claude_5(r"claude-(opus|sonnet)-5(?![-.]\d\b)", thinking=_ADAPTIVE),
    _claude_5(r"claude-haiku", thinking=_ADAPTIVE, only_toolsets=True),
    _claude_5(
        r"claude-sonnet",
        thinking=Family(_FIVE, on=True, off="between_tools"),
        forces_tools=False,
        only_toolsets=True,
    ),
    _claude(
        r"claude-mythos-preview", thinking=Family(f"{_THREE} max", budgets=_CLAUDE_BUDGET, on=True)
    ),
    _claude_5(r"claude-fable-5(?![-.]\d\b)", thinking=_ALWAYS, no_schemas_on=_BEDROCK),
    _claude_5(
        r"claude-fable-5[-.]1\b", thinking=_ALWAYS, forces_tools=False, no_schemas_on=_BEDROCK
    ),
    _claude_5(
        r"claude-fable",
        thinking=_ALWAYS,
        forces_tools=False,
        only_toolsets=True,
        no_schemas_on=_BEDROCK,
    ),
    _claude_5(r"claude-[a-z]+-\d", thinking=_ALWAYS, forces_tools=False, only_toolsets=True),
    _claude(r"claude-", thinking=_ALWAYS),
    _gpt(r"gpt-(3|4|5-chat)", thinking=_NEVER, temperature="any"),
    _gpt(r"^o[134]\b", thinking=Family(_THREE)),
    _gpt(r"gpt-5\.\d-chat", thinking=Family("medium")),
    _gpt(r"gpt-5-pro", thinking=Family("high"), chat="nothing"),
    _gpt(r"gpt-5\.\d-pro", thinking=Family("medium high xhigh"), chat="nothing"),
    _gpt(r"gpt-5(\.[12])?-codex", thinking=Family(_FOUR), chat="nothing"),
    _gpt(r"gpt-5\.3-codex", thinking=Family(_FOUR, off=False), temperature=_UNLESS, chat="nothing"),
    _gpt(r"gpt-5(?!\.)", thinking=Family(f"minimal {_THREE}", off="minimal")),
    _gpt(r"gpt-5\.1", thinking=Family(_THREE, off=False), temperature=_UNLESS),
    _gpt(r"gpt-5\.[23]", thinking=Family(_FOUR, off=False), temperature=_UNLESS),
    _gpt(r"gpt-5\.4", thinking=Family(_FOUR, off=False), temperature=_UNLESS, chat=_TOOLS),
    _gpt(
        r"gpt-5\.5",
        thinking=Family(_FOUR, off=False, unasked=True),
        temperature=_UNLESS,
        chat=_TOOLS,
    ),
    _gpt(
        r"gpt-(5|6-sol|6-luna|6\.1-terra)",
        thinking=Family(_FIVE, off=False, unasked=True),
        temperature=_UNLESS,
        chat=_TOOLS,
        cache_breakpoints=True,
    ),
    _gpt(r"gpt-\d", thinking=Family(_FIVE, unasked=True), chat=_TOOLS, cache_breakpoints=True),
    _gemini(r"gemini-(1|2\.0)|gemma-[23]", thinking=_NEVER),
    _gemini(r"gemini-2\.5-pro", thinking=Family(budgets=(128, 32768), on=-1)),
    _gemini(r"gemini-2\.5-flash-lite", thinking=Family(budgets=(512, 24576), on=-1, off=False)),
    _gemini(r"gemini-2\.5", thinking=Family(budgets=(1, 24576), on=-1, off=False)),
    _gemini(r"gemma-|flash(-lite)?-image", thinking=Family("minimal high", off="minimal")),
    _gemini(r"nano-banana", thinking=Family("minimal high", on=True, off="minimal")),
    _gemini(r"gemini-3-pro", thinking=Family("low high", budgets=_ANY_BUDGET, on=True)),
    _gemini(
        r"flash-lite", thinking=Family(f"minimal {_THREE}", budgets=_ANY_BUDGET, off="minimal")
    ),
    _gemini(
        r"gemini-3(\.[1-6])?-flash",
        thinking=Family(f"minimal {_THREE}", budgets=_ANY_BUDGET, on=True, off="minimal"),
    ),
    _gemini(r"gemini-4-(hydrogen|neon)", thinking=Family(_FOUR, budgets=_ANY_BUDGET, on=True)),
    _gemini(r"gemini-", thinking=Family(_THREE, budgets=_ANY_BUDGET, on=True)),
    Model("xai", r"grok-3-mini", _BY_XAI, Family("low high")),
    Model("xai", r"grok-(2|4(-0709|-latest)?$|4\.20|code)", _BY_XAI, _NO_CONTROL),
    Model("xai", r"grok-(3|4-|4\.3|latest)", _BY_XAI, Family(_THREE, off=False)),
    Model("xai bedrock", r"grok-4\.[0-5]\b", _BY_XAI, Family(_THREE)),
    Model("xai bedrock", r"grok-", _BY_XAI, Family(_FOUR)),
    Model("groq bedrock", r"gpt-oss", _BY_BEDROCK, Family(_THREE), max_stops=0),
    Model("groq", r"qwen3", _BY_GROQ, Family("default", off=False)),
    Model("groq bedrock", r"deepseek.r1", _BY_BEDROCK, _NO_CONTROL),
    Model("groq bedrock", r"llama|nova-(micro|lite|pro|premier)", _BY_BEDROCK, _NEVER),
    Model(
        "mistral",
        r"mistral-(small|medium|vibe)|magistral|glm-5-2",
        _BY_MISTRAL,
        Family("high", off=False),
    ),
    Model(
        "mistral",
        r"(mini|code|dev)stral|(pix|vox)tral|mistral-(code|large-(2[45]|latest))",
        _BY_MISTRAL,
        _NEVER,
    ),
    Model("mistral", r"mistral-large", _BY_MISTRAL, Family(_THREE)),
    Model("mistral", r"zai-glm", _BY_MISTRAL, Family("low high max", on="high")),
    Model("bedrock", r"mistral\.", _BY_BEDROCK, call_id="[A-Za-z0-9]{9}"),
    Model("bedrock", r"qwen", _BY_BEDROCK, Family("low high", off=False)),
    Model("bedrock", r"nova-", _BY_BEDROCK, Family(_THREE, off=False)),
    Model("bedrock", r"deepseek", _BY_BEDROCK, Family("high", off=False)),
    Model("vllm llama-cpp", r"kimi|deepseek", _BY_TEMPLATE, template_switch="thinking"),
    Model("ollama", r"", _BY_OLLAMA, Family(_THREE, on=True, off=False)),
]
_UNKNOWN = Model("", "", "")


def model_of(target: Target) -> Model:
    # Many hosts speak OpenAI's formats, each for its own models. Any other format names the host.
    host = target.provider if target.format.startswith("openai") else target.format
    host = host.removesuffix("-interactions")
    return _find(host, target.model.lower())


def family_of(target: Target) -> Family | None:
    return model_of(target).thinking


@functools.lru_cache(maxsize=256)
def _find(host: str, name: str) -> Model:
    rows = (row for row in TABLE if host in row.hosts.split() and re.search(row.pattern, name))
    return next(rows, _UNKNOWN)
