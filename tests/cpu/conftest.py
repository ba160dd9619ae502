import platform

import pytest

from support.emulation import Emulated
from support.processes import require_programs


@pytest.fixture(scope="session")
def arm_build(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("emulation is for x86 machines; on Arm, NEON runs natively in the other tests")
    require_programs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    emulator = ["qemu-aarch64", "-cpu", "cortex-a53", "-L", "/usr/aarch64-linux-gnu"]
    return Emulated(tmp_path_factory.mktemp("arm"), "aarch64-linux-gnu-gcc", emulator)


@pytest.fixture
def arm(arm_build):
    arm_build.clear()
    return arm_build
