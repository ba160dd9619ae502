import os
import platform
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(command, check=True, cwd=None, timeout=280, **env):
    done = subprocess.run(
        list(map(str, command)),
        env={**os.environ, **env},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_python(source, **options):
    return run([sys.executable, "-c", textwrap.dedent(source)], **options)


def run_cli(*arguments, **options):
    return run([sys.executable, "-m", "ds_accel", *arguments], **options)


def missing(what):
    """Skip for want of a test dependency, except in CI on x86, which must have them all."""
    if os.environ.get("CI") and platform.machine() == "x86_64":
        pytest.fail(f"CI lacks {what}")
    pytest.skip(f"needs {what}")


def require_programs(*programs):
    for program in programs:
        if not shutil.which(program):
            missing(program)
