"""Calls a function as soon as a module has been imported, without importing it.

An application may have to act before an HTTP library is imported: gevent patches `ssl` first, and
aiohttp reads `SSL_CERT_FILE` only once. wrapt has such hooks, but it imports `ssl` itself.
"""

import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A finder for `sys.meta_path`, which leaves the finding to the others there."""

    def __init__(self, names: Sequence[str], on_import: Callable[[str], None]) -> None:
        self._names, self._on_import = names, on_import
        self._finding: set[tuple[int, str]] = set()

    def start(self) -> None:
        """Begin to watch, and call the function now for the modules that are imported already."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        for name in self._names:
            if sys.modules.get(name):
                importlib.import_module(name)  # This waits if another thread is importing it.
                self._on_import(name)

    def stop(self) -> None:
        # Another thread may be going through the list, so it is replaced and not changed.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another tool's finder may ask all the others in the same way, and so come back here.
        if name not in self._names or (key := (threading.get_ident(), name)) in self._finding:
            return None
        self._finding.add(key)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._finding.remove(key)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._on_import)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's own loader, until the module is run."""

    def __init__(self, loader: Any, on_import: Callable[[str], None]) -> None:
        self._loader, self._on_import = loader, on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._on_import(module.__name__)
