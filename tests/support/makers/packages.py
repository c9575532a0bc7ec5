"""Imports the packages of requirements.txt."""

import importlib
import os
import sys
import warnings
from pathlib import Path
from unittest.mock import MagicMock

import pytest

_FOLDER = Path(__file__).parents[3] / ".tools" / "makers"
# Imported at the top of their modules, and used only to read training data or to train across GPUs.
_NOT_INSTALLED = ("datasets", "hs_connectors", "yunchang", "yunchang.globals")


def load(module):
    if not _FOLDER.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The makers' packages are missing. Run `make test`.")
    if str(_FOLDER) not in sys.path:
        sys.path.append(str(_FOLDER))
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        for name in _NOT_INSTALLED:
            patch.setitem(sys.modules, name, MagicMock())
        return importlib.import_module(module)
