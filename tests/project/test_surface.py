"""All that is public, frozen. A line that changes or goes from these snapshots is a break."""

import argparse
import enum
import importlib
import inspect
import re
import typing

import attrs
import pytest
from helpers import ROOT, module_name, unavailable
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

import llmevents_pytest
from llmevents import Policy
from llmevents.cli import build_parser
from llmevents.client.providers import PROVIDERS
from llmevents.formats.registry import FORMATS

PUBLIC_MODULES = sorted(
    module_name(path)
    for path in (ROOT / "llmevents").rglob("*.py")
    if "\n__all__ = " in path.read_text("utf-8") and path.name != "helpers.py"
)
PROTOCOLS = ("__enter__", "__aenter__", "__iter__", "__aiter__", "__await__", "__call__")
PRIVATE_BASES = ("BaseClient", "Registrar", "_Event", "_ContextManager")
# Users receive these, and never call their constructors.
NEVER_CALLED = (
    "Subscription",
    "Fault",
    "RecordedRequest",
    "ArgumentsUpdate",
    "JsonUpdate",
    "ToolRun",
    "Turn",
    "ModelStep",
    "ToolStep",
    "CustomStep",
    "Update",
)


class PlainText(SingleFileSnapshotExtension):
    file_extension = "txt"
    _write_mode = WriteMode.TEXT


@pytest.fixture
def frozen(snapshot):
    return snapshot.use_extension(PlainText)


class Shown(str):
    __repr__ = str.__str__


def shown(default):
    if default is inspect.Parameter.empty:
        return default
    if default is Policy.DEFAULT:
        return Shown("Policy.DEFAULT")
    plain = isinstance(default, str | int | float | tuple | None) and default is not attrs.NOTHING
    return default if plain else Shown("...")


def signature(function):
    """Without annotations, which each Python prints in its own way."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=shown(parameter.default))
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(parameters))


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("llmevents")]
    names = {name for base in ours for name in vars(base)}
    source = "".join(map(inspect.getsource, ours))
    names |= set(re.findall(r"^ +self\.([a-z]\w*)(?:: .+?)? = ", source, re.MULTILINE))
    # What a toolkit adds to its subclasses, or calls in them, is the toolkit's surface.
    foreign = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    names -= foreign - {"clear"}
    for name in sorted(name for name in names if name[0] != "_" or name in PROTOCOLS):
        member = getattr(cls, name, None)
        if isinstance(member, enum.Enum):
            yield f"{name} = {member.value!r}"
        else:
            yield name + (signature(member) if inspect.isroutine(member) else "")


def describe(name, value):
    if inspect.ismodule(value):
        return [f"module {name}"]
    if typing.get_origin(value) is typing.Literal:
        return [f"{name} = {typing.get_args(value)}"]
    if not (callable(value) or typing.get_args(value)):
        return [name]
    if not inspect.isclass(value):
        union = " | ".join(member.__name__ for member in typing.get_args(value))
        return [f"{name} = {union}" if union else f"def {name}{signature(value)}"]
    bases = [b.__name__ for b in value.__bases__ if b.__name__ not in ("object", *PRIVATE_BASES)]
    ours = getattr(value.__init__, "__module__", "").startswith("llmevents")
    head = f"class {name}{signature(value.__init__) if ours and name not in NEVER_CALLED else ''}"
    return [head + f": {', '.join(bases)}" * bool(bases), *(f"    {m}" for m in members(value))]


def load(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        unavailable(f"a toolkit is missing: {error}")


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_module(name, frozen):
    module = load(name)
    lines = [line for n in sorted(module.__all__) for line in describe(n, getattr(module, n))]
    assert "\n".join(lines) + "\n" == frozen


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_it_is_in_the_reference_with_docstrings(name):
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs/reference").glob("*.md"))
    assert re.search(rf"^::: {re.escape(name)}$", pages, re.MULTILINE)
    module = load(name)
    values = {n: getattr(module, n) for n in module.__all__}
    assert [n for n, value in values.items() if not (value.__doc__ or typing.get_args(value))] == []


def commands(parser):
    groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    yield parser.prog
    for action in parser._actions:
        if action not in groups and action.dest != "help":
            name = "/".join(action.option_strings) or action.dest.upper()
            value = "" if action.nargs == 0 or not action.option_strings else " VALUE"
            choices = f" in {list(action.choices)}" if action.choices else ""
            yield f"    {name}{value}{choices}{' (required)' * action.required}"
    for group in groups:
        for command in group.choices.values():
            yield from commands(command)


def test_command_line(frozen):
    assert "\n".join(commands(build_parser())) + "\n" == frozen


def test_names_that_are_strings(frozen):
    fixtures = [
        name for name in vars(llmevents_pytest) if name.startswith(("llm_", "event", "merged"))
    ]
    lines = [f"provider {name}: {row.format}" for name, row in PROVIDERS.items()]
    lines += [*(f"format {name}" for name in FORMATS), *(f"fixture {name}" for name in fixtures)]
    assert "\n".join(lines) + "\n" == frozen
