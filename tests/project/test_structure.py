"""Imports point one way, as docs/architecture.md draws them."""

import ast
import graphlib
import importlib
import re
import sys
from pathlib import Path

import pytest
from helpers import ROOT, module_name, run_python

from llmevents.testing import Fault, Reply

# A module may import from its own line and those above it.
LAYERS = [
    "values",
    "system",
    "formats engine",
    "transcript",
    "bus delivery",
    "runtime",
    "client tap proxy",
    "content helpers",
    "transforms subscribers audit relay web agents chat ui testing",
    "cli __main__",
]
LAYER_OF = {name: number for number, line in enumerate(LAYERS) for name in line.split()}
SOURCES = {module_name(path): path for path in (ROOT / "llmevents").rglob("*.py")}
OPTIONAL = {"requests", "urllib3", "asyncio", "tkinter", "PySide6", "textual", "rich", "redis"}
OPTIONAL |= {
    "botocore",
    "opentelemetry",
    "pytest",
    "syrupy",
    "filelock",
    "genai_prices",
    "regex",
    "aiohttp",
}


def imported_by(module):
    """Those inside functions too, but not one that only a type checker runs."""
    source = SOURCES[module].read_text("utf-8")
    source = re.sub(r"^if TYPE_CHECKING:\n    from .*\n\n", "", source, flags=re.M)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in SOURCES else node.module


IMPORTS = {module: set(imported_by(module)) & set(SOURCES) for module in SOURCES}


def layer(module):
    return LAYER_OF[module.split(".")[1] if "." in module else "client"]


def test_imports_point_one_way():
    wrong = [(a, b) for a, needs in IMPORTS.items() for b in needs if layer(b) > layer(a)]
    assert wrong == []


def test_features_import_only_public_names():
    """Besides those, they may use `system/` and `helpers.py`."""
    private = []
    for module, path in SOURCES.items():
        feature = ".".join(module.split(".")[:2])
        if layer(module) != LAYER_OF["audit"]:
            continue
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                private += [(module, a.name) for a in node.names if a.name.startswith("llmevents.")]
            source = getattr(node, "module", None) or ""
            is_allowed = f"{source}.".startswith((f"{feature}.", "llmevents.system."))
            if source.startswith("llmevents") and not is_allowed:
                public = getattr(importlib.import_module(source), "__all__", ())
                private += [(module, source, a.name) for a in node.names if a.name not in public]
    assert private == []


def test_nothing_reads_bytecode_or_frames():
    words = re.compile(
        r"_getframe|currentframe|\bf_back|\bf_lasti|__globals__|co_code|import dis\b"
    )
    assert [m for m, path in SOURCES.items() if words.search(path.read_text("utf-8"))] == []


def test_there_are_no_cycles():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(SOURCES)


@pytest.mark.parametrize(
    "code",
    [
        "from llmevents.engine.parser import Parser; Parser().feed(b'data: {}\\n\\n')",
        "import llmevents.subscribers, llmevents.audit, llmevents.cli",
    ],
)
def test_nothing_heavy_or_optional_is_loaded_before_its_use(code):
    done = run_python("-c", f"{code}; import sys; print(*sys.modules)")
    assert "llmevents.engine.parser" in done.stdout, done.stderr
    assert OPTIONAL & set(done.stdout.split()) == set()


def test_the_core_runs_without_what_only_posix_has(llm_server):
    llm_server.add("Hello")
    code = f"""
import os, signal, socket, sys, requests, select, selectors
sys.modules.update(dict.fromkeys(["fcntl", "termios", "pwd", "grp", "resource", "pty"]))
del os.fork, os.fchmod, os.getuid, signal.SIGALRM, signal.pthread_kill, select.poll
del socket.MSG_DONTWAIT, selectors.PollSelector
from llmevents.cli import main
main(["chat", "Hi", "--provider", "vllm", "--model", "m", "--base-url", "{llm_server.url}"])
"""
    done = run_python("-c", code.replace("del ", "if os.name == 'posix': del "))
    assert done.stdout == "Hello\n", done.stderr


def test_a_delta_runs_through_the_files_that_the_docs_name(llm_server):
    llm_server.add(Reply("x" * 20, delta_size=1, fault=Fault.stall(at="x" * 10)))
    stream, files = llm_server.client().stream("Hi"), set()

    @stream.on_text_delta
    def trace_the_eleventh(event):
        if event.seq == 11:
            sys.setprofile(lambda frame, kind, argument: files.add(Path(frame.f_code.co_filename)))
            llm_server.resume()
        elif event.seq == 12:
            sys.setprofile(None)

    stream.run()
    package = ROOT / "llmevents"
    ours = {file.relative_to(package).as_posix() for file in files if package in file.parents}
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    walk = page.partition("## One delta")[2].partition("## One cancel")[0]
    named = set(re.findall(r"`([\w/]+\.py)`", walk))
    assert ours - {"testing/server.py"} == named
