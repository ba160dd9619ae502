"""Builds the native library into the wheel, so that nothing compiles at first use."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "libds_cpu.so"
SOURCES = Path(__file__).parent / "csrc"

# Without contraction, every variant rounds alike, so replicas on unlike machines stay equal.
FLAGS = [
    *("-std=gnu11", "-O3", "-fPIC", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra"),
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
VARIANTS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "baseline": [],
        "avx2": AVX2,
        "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
    },
    "aarch64": {"baseline": [], "neon": []},
}


def find_compiler() -> list[str]:
    named = os.environ.get("CC", "").strip()
    for command in [shlex.split(named)] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CC={named} was not found" if named else "none is on PATH"
    raise SystemExit(f"ds-accel-cpu needs a C compiler and {missing}: install gcc or set CC.")


def run(command: list[str]) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"ds-accel-cpu could not be built: `{shlex.join(command)}` failed.")
    return done.stdout


def build_library(compiler: list[str], output: Path) -> None:
    machine = run([*compiler, "-dumpmachine"]).split("-")[0]
    # Only the kernels get instruction-set flags; the rest must run on any processor.
    units = {path.stem: [str(path)] for path in SOURCES.glob("*.c")}
    for variant, flags in VARIANTS.get(machine, {"baseline": []}).items():
        defines = [f"-DDS_VARIANT={variant}", f"-DDS_ISA_{variant.upper()}"]
        for path in SOURCES.glob("kernels/*.c"):
            units[f"{path.stem}-{variant}"] = [*flags, *defines, str(path)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        cache = Path(os.environ.get("DS_CPU_BUILD_CACHE") or scratch)
        cache.mkdir(parents=True, exist_ok=True)
        headers = b"".join(path.read_bytes() for path in sorted(SOURCES.rglob("*.h")))
        version = run([*compiler, "--version"]).partition(" ")[2]  # cc and gcc may be one program
        shared = hashlib.sha256(headers + repr((machine, version, compiler[1:], FLAGS)).encode())

        def compiled(unit: list[str]) -> str:
            digest = shared.copy()
            digest.update(repr(unit[:-1]).encode() + Path(unit[-1]).read_bytes())
            if not (target := cache / f"{digest.hexdigest()}.o").exists():
                draft = target.with_suffix(f".{os.getpid()}")  # another build may share the cache
                run([*compiler, *FLAGS, "-c", *unit, "-o", str(draft)])
                draft.replace(target)
            return str(target)

        objects = list(pool.map(compiled, [units[name] for name in sorted(units)]))
        output.unlink(missing_ok=True)  # a running process may have the old file mapped
        linker = shlex.split(os.environ.get("DS_CPU_LINKER", "")) or compiler
        run([*linker, "-shared", *objects, "-lm", "-pthread", "-o", str(output)])


class NativeBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiler = find_compiler()
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            build_library(compiler, Path(self.root, "src", "ds_cpu", LIBRARY))
        else:
            output = Path(self._scratch.name, LIBRARY)
            build_library(compiler, output)
            build_data["force_include"][str(output)] = f"ds_cpu/{LIBRARY}"
        own = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        platform = os.environ.get("DS_CPU_WHEEL_PLATFORM") or own  # set by whoever cross-compiles
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


if __name__ == "__main__":
    default = SOURCES.parent / "src" / "ds_cpu" / LIBRARY
    build_library(find_compiler(), Path(sys.argv[1]) if sys.argv[1:] else default)
