"""Chooses between PySide6 and PyQt6. A process that loads both may crash, so only one is imported.

The choice is the one that the application has imported. Failing that, it is the one that `QT_API`
names, and then the one that is installed. PySide6 wins a tie.
"""

import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from llmevents.errors import needs

__all__ = ["QtCore", "QtGui", "QtWidgets", "Signal", "Slot"]


def _choose() -> str:
    names = ("PySide6", "PyQt6")
    imported = [name for name in names if sys.modules.get(f"{name}.QtCore")]
    named = [name for name in names if name.lower() == os.environ.get("QT_API", "").lower()]
    return next(iter(imported or named or filter(find_spec, names)), "PySide6")


if TYPE_CHECKING or _choose() == "PySide6":
    with needs("PySide6-Essentials", "llmevents.ui.qt"):
        from PySide6 import QtCore, QtGui, QtWidgets
        from PySide6.QtCore import Signal, Slot
else:
    with needs("PyQt6", "llmevents.ui.qt"):
        from PyQt6 import QtCore, QtGui, QtWidgets
        from PyQt6.QtCore import pyqtSignal as Signal
        from PyQt6.QtCore import pyqtSlot as Slot
