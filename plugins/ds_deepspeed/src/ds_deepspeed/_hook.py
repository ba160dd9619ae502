"""The import hook. Python may load this at start-up, so it imports nothing heavy."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

VARIABLE = "DS_ACCEL_DEEPSPEED"
KNOWN_GOOD = "deepspeed>=0.20.3,<0.21"

_SELECTOR = "deepspeed.accelerator.real_accelerator"


class _Hook:
    """Stays armed until it has succeeded, so a second try at a refused import is refused too."""

    applied = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in ("deepspeed", _SELECTOR):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            then = self._set_accelerator if name == _SELECTOR else self._finish
            spec.loader = _Watched(spec.loader, then)  # type: ignore[assignment]
        return spec

    def _set_accelerator(self, selector: ModuleType) -> None:
        from ds_deepspeed import _activation

        _activation.set_accelerator(selector)

    def _finish(self, deepspeed: ModuleType) -> None:
        from ds_deepspeed import _activation

        _activation.finish(deepspeed)
        self.applied = True
        sys.meta_path.remove(self)


class _Watched:
    """A loader that reports back once its module has run."""

    def __init__(self, loader: object, then: Callable[[ModuleType], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__loader__"] = vars(module)["__spec__"].loader = self._loader
        try:
            _check_variable()
            module.__loader__.exec_module(module)  # type: ignore[union-attr]
            self._then(module)
        except BaseException:
            if module.__name__ == "deepspeed":  # its parts may have bound either accelerator
                for name in [name for name in sys.modules if name.startswith("deepspeed.")]:
                    del sys.modules[name]
            raise


def _check_variable() -> None:
    if os.environ.get(VARIABLE, "") not in ("", "0", "1"):
        from ds_accel import ConfigurationError

        raise ConfigurationError(f"{VARIABLE} takes 0 or 1, not {os.environ[VARIABLE]!r}")


HOOK = _Hook()


def arm() -> None:
    if HOOK not in sys.meta_path:
        sys.meta_path.insert(0, HOOK)
