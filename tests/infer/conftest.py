import contextlib

import pytest
import torch

from ds_accel import ops
from ds_cpu._library import best_variant
from support.language_models import DECODER_OPS


@pytest.fixture(autouse=True)
def kernel(request):
    """Pins every inference op: to the best native kernel, unless a test asks for another."""
    name = getattr(request, "param", f"cpu-{best_variant()}")
    with contextlib.ExitStack() as pins:
        for op in DECODER_OPS:
            pins.enter_context(ops.pin(op, name))
        yield name


@pytest.fixture(autouse=True)
def one_thread(threads):
    """Beside another worker, tiny models spend their time waiting for their second thread."""
    torch.set_num_threads(1)
