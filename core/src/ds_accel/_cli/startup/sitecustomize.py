"""Gives a launched script the launcher's way of failing, and changes nothing else about its start.

Python imports this because the launcher put its folder first on PYTHONPATH.
"""

import contextlib
import importlib
import os
import sys
from types import TracebackType


def _hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if not isinstance(error, KeyboardInterrupt):
        from ds_accel._cli.failures import end_script

        end_script(error, lambda: _previous(kind, error, trace))


_folder = os.path.dirname(__file__)
sys.path.remove(_folder)
_rest = [entry for entry in os.environ.pop("PYTHONPATH").split(os.pathsep) if entry != _folder]
if _rest:
    os.environ["PYTHONPATH"] = os.pathsep.join(_rest)

_this = sys.modules.pop(__name__)
with contextlib.suppress(ModuleNotFoundError):
    importlib.import_module(__name__)  # the installation's own, which this one hides
sys.modules.setdefault(__name__, _this)

_previous, sys.excepthook = sys.excepthook, _hook
