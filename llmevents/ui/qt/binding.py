"""Chooses between PySide6 and PyQt6. A process that loads both may crash, so only one is imported.

The choice is the one that the application has imported. Failing that, it is the one that `QT_API`
names, and then the one that is installed. PySide6 wins a tie.
"""

import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from llmevents.helpers import needs


def _choose() -> str:
    names = ("PySide6", "PyQt6")
    imported = [name for name in names if sys.modules.get(f"{name}.QtCore")]
    named = [name for name in names if name.lower() == os.environ.get("QT_API", "").lower()]
    return next(iter(imported or named or filter(find_spec, names)), "PySide6")


if TYPE_CHECKING or _choose() == "PySide6":
    with needs("PySide6-Essentials", "llmevents.ui.qt"):
        from PySide6 import QtCore as QtCore
        from PySide6 import QtGui as QtGui
        from PySide6 import QtWidgets as QtWidgets

    Signal, Slot = QtCore.Signal, QtCore.Slot
else:
    with needs("PyQt6", "llmevents.ui.qt"):
        from PyQt6 import QtCore, QtGui, QtWidgets  # noqa: F401

    Signal, Slot = QtCore.pyqtSignal, QtCore.pyqtSlot
