import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ds_accel import ops
from ds_cpu._library import runnable_variants
from support.adam import DTYPES


@pytest.fixture(params=[*(f"cpu-{variant}" for variant in runnable_variants()), "reference"])
def kernel(request):
    with ops.pin("packbits", request.param), ops.pin("unpackbits", request.param):
        yield


def check(values):
    signs = values.double().numpy().ravel() >= 0
    bits = ops.packbits(values)
    assert np.array_equal(bits.numpy(), np.packbits(signs))
    unpacked = ops.unpackbits(bits, values.numel(), values.dtype)
    assert unpacked.dtype == values.dtype
    assert np.array_equal(unpacked.double().numpy(), signs * 2.0 - 1)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.floats(width=32), max_size=200), st.sampled_from(DTYPES))
def test_any_values_match_numpy(kernel, values, dtype):
    check(torch.tensor(values, dtype=torch.float32).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_strided_and_scalar_tensors(kernel, threads, dtype):
    threads(3)
    values = torch.randn(1001, 777).to(dtype)
    for view in (values, values.t(), values[::3, 1:], values[0, 0], values[:0]):
        check(view)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.packbits(torch.ones(3, dtype=torch.int32)), "floats"),
        (lambda: ops.packbits(torch.ones(3).to_sparse()), "sparse"),
        (lambda: ops.unpackbits(torch.ones(1), 8), "uint8"),
        (lambda: ops.unpackbits(torch.ones(1, dtype=torch.uint8), 9), "from 0 to 8"),
        (lambda: ops.unpackbits(torch.ones(1, dtype=torch.uint8), -1), "from 0 to 8"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
