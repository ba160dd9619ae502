"""Finding torch's SYCL runtime, and caching what must be built for it on this machine."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from ds_accel import KernelError

SOURCES = Path(__file__).with_name("sycl")
SERVED_RUNTIME = "libsycl.so.9"


def loaded_runtime() -> Path | None:
    """The libsycl in this process. It is never loaded from here: a second one would crash."""
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        if "/libsycl.so" in line:
            return Path(line.split(maxsplit=5)[5])
    return None


def obstacle() -> str | None:
    """Why our kernels cannot be used here, if they cannot."""
    import torch

    runtime = loaded_runtime()
    if (
        not str(torch.version.xpu).startswith("2026")
        or not runtime
        or _soname(runtime) != SERVED_RUNTIME
    ):
        return (
            f"our kernels need {SERVED_RUNTIME} (oneAPI 2026, torch 2.13), but this torch has "
            f"oneAPI {torch.version.xpu}; Adam uses torch's fused kernel instead"
        )
    if _cache_path("shim", "", ".so").exists():
        return None
    if not (_headers(runtime) / "sycl/sycl.hpp").exists():
        return f"the SYCL headers are not in {_headers(runtime)}; reinstall intel-sycl-rt"
    return (
        None if shutil.which(_compiler()) else f"{_compiler()} is needed once, and is not on PATH"
    )


def shim() -> Path:
    def build(output: Path) -> None:
        runtime = _runtime()
        command = [
            _compiler(),
            "-std=c++17",
            "-O1",
            "-w",
            "-shared",
            "-fPIC",
            f"-I{_headers(runtime)}",
        ]
        command += [str(SOURCES / "shim.cpp"), str(runtime), "-o", str(output)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise KernelError(f"building the SYCL shim failed: {done.stderr[-500:]}")

    return cached("shim", "", ".so", build)


def cached(name: str, source: str, suffix: str, build: Callable[[Path], None]) -> Path:
    """What `build` makes, made once for each source, shim and runtime version."""
    path = _cache_path(name, source, suffix)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the kernel drops it if we die, so it is never stale
            if not path.exists():
                draft = path.with_suffix(".draft")
                build(draft)
                draft.replace(path)
    return path


def _cache_path(name: str, source: str, suffix: str) -> Path:
    import torch

    runtime = _runtime()
    identity = f"{torch.version.xpu} {runtime.name} {runtime.stat().st_size}".encode()
    content = source.encode() + (SOURCES / "shim.cpp").read_bytes()
    digest = hashlib.sha256(identity + content).hexdigest()[:24]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "ds-accel" / f"{name}-{digest}{suffix}"


def _runtime() -> Path:
    runtime = loaded_runtime()
    if runtime is None:
        raise KernelError("torch has loaded no SYCL runtime")
    return runtime


def _soname(runtime: Path) -> str:
    return ".".join(runtime.name.split(".")[:3])


def _headers(runtime: Path) -> Path:
    return runtime.parent.parent / "include"


def _compiler() -> str:
    return os.environ.get("CXX") or "g++"
