"""The protocol under ThreadSanitizer, which checks it against C11's memory model, not x86's."""

import platform

import pytest

from support.processes import ROOT, missing, require_programs, run

SOURCES = ROOT / "plugins/ds_cpu/csrc"


def build(folder, protocol):
    (folder / "shm.c").write_text(protocol)
    files = [folder / "shm.c", SOURCES / "kernels/reduce.c", ROOT / "tests/fixtures/shm_threads.c"]
    flags = [
        "-O1",
        "-g",
        "-fsanitize=thread",
        "-fno-builtin",
        "-DDS_VARIANT=baseline",
        f"-I{SOURCES}",
    ]
    done = run(["cc", *flags, *files, "-lm", "-pthread", "-o", folder / "threads"], check=False)
    if "tsan" in done.stderr:
        missing("ThreadSanitizer")
    assert done.returncode == 0, done.stderr
    require_programs("setarch")  # older sanitizers cannot cope with today's address randomisation
    return ["setarch", platform.machine(), "-R", folder / "threads"]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build(tmp_path_factory.mktemp("tsan"), (SOURCES / "shm.c").read_text())


@pytest.mark.parametrize("size", [2, 3, 4])
def test_there_is_no_race(program, size):
    done = run([*program, size, 3000])
    assert (done.stdout, done.stderr) == ("right\n", "")


def test_ordering_that_would_only_work_on_x86_is_caught(tmp_path):
    weakened = (SOURCES / "shm.c").read_text().replace("order_acquire", "order_relaxed")
    assert "data race" in run([*build(tmp_path, weakened), 2, 100], check=False).stderr
