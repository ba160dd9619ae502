import contextlib

import pytest

from ds_accel import ops
from ds_cpu._library import best_variant
from ds_cpu_plugin import _KERNELS


@pytest.fixture(autouse=True)
def kernel(request):
    """Pins every inference op: to the best native kernel, unless a test asks for another."""
    name = getattr(request, "param", f"cpu-{best_variant()}")
    with contextlib.ExitStack() as pins:
        for op in (*_KERNELS["rowwise"], *_KERNELS["attention"], *_KERNELS["linear"]):
            pins.enter_context(ops.pin(op, name))
        yield name
