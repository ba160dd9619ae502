"""Builds every package's sdist and wheels, ready to publish."""

from __future__ import annotations

import argparse
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NATIVE = ROOT / "plugins/ds_cpu"
MACHINES = ("x86_64", "aarch64")
GLIBC = 28  # the minor version that torch's own wheels need


def build(*arguments: object, **env: str) -> None:
    command = [sys.executable, "-m", "build", "--no-isolation", *map(str, arguments)]
    subprocess.run(command, env=os.environ | env, check=True)


def gcc_for(machine: str) -> str:
    name = "gcc" if machine == platform.machine() else f"{machine}-linux-gnu-gcc"
    if not shutil.which(name):
        raise SystemExit(f"the wheel for {machine} needs {name}: install it, or use --machines")
    return name


def build_native(machine: str, compiler: str, out: Path) -> None:
    """From the sdist, which proves it complete.

    zig links against an old glibc. gcc compiles, as it does for the tests.
    """
    helpers = subprocess.check_output([compiler, "-print-libgcc-file-name"], text=True).strip()
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.2.{GLIBC}"]
    linker = shlex.join([*zig, "-s", "-Wl,-z,defs", helpers])
    tag = f"manylinux_2_{GLIBC}_{machine}"
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(next(out.glob("ds_accel_cpu-*.tar.gz"))) as sdist:
            sdist.extractall(scratch, filter="data")
        (source,) = Path(scratch).iterdir()
        env = {"CC": compiler, "DS_CPU_LINKER": linker, "DS_CPU_WHEEL_PLATFORM": tag}
        build("--wheel", "--outdir", out, source, **env)
    audit(next(out.glob(f"*{tag}.whl")), machine)


def audit(wheel: Path, machine: str) -> None:
    command = [sys.executable, "-m", "auditwheel", "show", "--json", str(wheel)]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    allowed = [f"manylinux_2_{minor}_{machine}" for minor in range(GLIBC + 1)]
    if report["overall_tag"] not in allowed or report["external_libs"]:
        raise SystemExit(f"auditwheel does not confirm {wheel.name}: {report}")
    print(f"auditwheel confirms {wheel.name}, as {report['overall_tag']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    parser.add_argument("--machines", nargs="+", choices=MACHINES, default=MACHINES)
    options = parser.parse_args()
    compilers = {machine: gcc_for(machine) for machine in options.machines}
    for earlier in options.out.glob("ds_accel*"):
        earlier.unlink()
    for package in [ROOT / "core", *sorted((ROOT / "plugins").iterdir())]:
        build("--outdir", options.out, package, *["--sdist"] * (package == NATIVE))
    for machine, compiler in compilers.items():
        build_native(machine, compiler, options.out)


if __name__ == "__main__":
    main()
