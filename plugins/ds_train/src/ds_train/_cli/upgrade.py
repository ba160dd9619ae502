"""`ds-accel upgrade`: all that is known of where earlier releases kept what they pickled.

A pickle names each class and function by its module. This rewrites those names as they stand in
the file. So it runs none of the file's code, and needs none of the user's own classes.
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import pickletools
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from ds_accel import DsAccelError

_MOVED = {  # a module, or one name in it
    **dict.fromkeys(
        (f"ds_accel.ops.{name}" for name in ("_adam_contract", "_adam_step", "_bare_adam")),
        "ds_accel.ops",
    ),
    "ds_train._offload:_Ferry": "ds_train._offload:OffloadBuffers",
    "ds_train._partitioned": "ds_train._zero.partitioned",
    "ds_train._placement:CastInputs": "ds_train._zero.casting:CastInputs",
    "ds_train._replicated": "ds_train._zero.replicated",
    "ds_train._optimizers.parts": "ds_train._inspection",
    "ds_infer._cache:RoomyLayer": "ds_infer._cache:PreallocatedCacheLayer",
    "ds_infer._families": "types:SimpleNamespace",  # a family is looked up anew
    "ds_infer._parallel:Share": "ds_infer._share:Share",
    "ds_infer._quantized": "ds_models.formats.modules",
    **{
        f"ds_infer._state_dicts:{name}": f"ds_models.formats.state_dicts:{name}"
        for name in ("_check", "_add_shapes", "_drop_shapes")
    },
}
_ATTRIBUTES = {"_ferry": "_buffers"}
_LEGACY_MAGIC, _LEGACY_PICKLES = 0x1950A86A20F9469CFC6C, 5  # torch's first format
_ALIGNMENT = 64  # of each member in torch's archives


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "ds-accel upgrade",
        None,
        "Rewrite what an earlier release pickled, so that this one opens it.",
    )
    parser.add_argument("old", type=Path, metavar="OLD", help="a file from torch.save or pickle")
    parser.add_argument("new", type=Path, metavar="NEW", help="the file to write")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(argv)
    old, new = options.old, options.new
    if os.path.lexists(new):
        raise DsAccelError(f"{new} exists; name a new file")
    if old.is_dir() or old.suffix == ".safetensors":
        raise DsAccelError(f"{old} is no pickle: checkpoints and exports open as they are")
    try:
        with tempfile.TemporaryDirectory(dir=new.parent) as scratch:
            draft = Path(scratch, new.name)
            with old.open("rb") as source, draft.open("wb") as target:
                is_archive = source.peek(4).startswith(b"PK\x03\x04")
                renamed = (_rewrite_archive if is_archive else _rewrite_stream)(source, target)
            shutil.copymode(old, draft)
            draft.rename(new)
    except OSError as error:
        raise DsAccelError(f"cannot upgrade {old} to {new}: {error.strerror}") from error
    except (ValueError, LookupError, zipfile.BadZipFile) as error:
        cause = "" if isinstance(error, LookupError) else f": {error}"
        raise DsAccelError(f"{old} is not a whole file from torch.save or pickle{cause}") from None
    line = f"wrote {new}" + ("" if renamed else f"; {old} needed no upgrade")
    print(json.dumps({"file": str(new), "renamed": renamed}) if options.json else line)
    return 0


def _rewrite_archive(source: IO[bytes], target: IO[bytes]) -> int:
    renamed = 0
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        if not any(name.endswith("/data.pkl") for name in old.namelist()):
            raise ValueError("it is an archive of something else")
        for name in old.namelist():
            entry = zipfile.ZipInfo(name)
            headers = 30 + len(name.encode()) + 4 + 20  # the member's, the padding's and zip64's
            padding = -(target.tell() + headers) % _ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with old.open(name) as member, new.open(entry, "w", force_zip64=True) as copy:
                if name.endswith("/data.pkl"):
                    renamed += _rewrite_pickle(member, copy)[0]
                shutil.copyfileobj(member, copy)
    return renamed


def _rewrite_stream(source: Any, target: IO[bytes]) -> int:
    renamed, last = _rewrite_pickle(source, target)
    if last == _LEGACY_MAGIC:  # whose tensors' bytes follow its pickles
        renamed += sum(_rewrite_pickle(source, target)[0] for _ in range(_LEGACY_PICKLES - 1))
        shutil.copyfileobj(source, target)
    while source.peek(1):
        renamed += _rewrite_pickle(source, target)[0]
    return renamed


class _Recorder:
    """A file that keeps what has been read from it since it was last asked."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.parts = file, list[bytes]()

    def read(self, size: int) -> bytes:
        self.parts.append(self._file.read(size))
        return self.parts[-1]

    def readline(self) -> bytes:
        self.parts.append(self._file.readline())
        return self.parts[-1]


def _rewrite_pickle(source: IO[bytes], target: IO[bytes]) -> tuple[int, Any]:
    """How many names it changed, and the last value in the pickle."""
    recorder: Any = _Recorder(source)
    memo: dict[int, Any] = {}
    pushed: list[Any] = [None, None]  # the last two values, where they are short constants
    renamed = 0
    opcodes: Any = pickletools.genops(recorder)
    for opcode, argument, _ in opcodes:
        parts, recorder.parts, kind = recorder.parts, [], opcode.name
        if kind == "FRAME":  # frames are optional, and their lengths would change
            continue
        if kind in ("GLOBAL", "STACK_GLOBAL"):
            module, name = argument.split(" ") if kind == "GLOBAL" else pushed
            if moved := _MOVED.get(f"{module}:{name}") or _MOVED.get(module):
                lines = "\n".join([*moved.split(":"), name][:2])
                parts = [pickle.POP * 2 * (kind != "GLOBAL"), pickle.GLOBAL, f"{lines}\n".encode()]
                renamed += 1
        elif "UNICODE" in kind and argument in _ATTRIBUTES:
            parts = [pickle.UNICODE, f"{_ATTRIBUTES[argument]}\n".encode()]
            renamed += 1
        target.writelines(parts)
        if kind == "MEMOIZE" or kind.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = pushed[1]
        elif kind != "STOP":
            value = memo[argument] if kind.endswith("GET") else argument
            pushed = [pushed[1], value if isinstance(value, str | int) else None]
    return renamed, pushed[1]
