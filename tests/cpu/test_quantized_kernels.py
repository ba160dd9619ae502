"""What the CPU's quantized kernels promise beyond the ops' own cases."""

import pytest
import torch

from ds_accel import ops
from ds_accel.contracts import op_named
from ds_cpu._library import probe_variant, runnable_variants
from ds_cpu_plugin import DOT_VARIANTS
from support.language_models import error
from support.quantized import FORMATS, decoded, pinned

VARIANTS = runnable_variants() + [v for v in DOT_VARIANTS if probe_variant(v).state == "ready"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_rows_result_depends_on_neither_the_batch_nor_the_threads(threads, variant, format):
    x, linear = torch.randn(261, 1000), op_named(f"linear[{format}]")
    codes, scales = op_named(f"quantize[{format}]")(torch.randn(203, 1000))
    with pinned(f"cpu-{variant}"):
        torch.set_num_threads(1)
        alone = torch.stack([linear(row, codes, scales, outputs=203) for row in x])
        for count, rows in [(2, 261), (3, 12), (5, 7), (2, 3), (2, 2), (7, 1)]:
            torch.set_num_threads(count)
            assert torch.equal(linear(x[:rows], codes, scales, outputs=203), alone[:rows])
    assert error(alone, x.double() @ decoded(codes, scales, 203, 1000).T) < 0.006


@pytest.mark.parametrize("format", FORMATS)
def test_an_outlier_costs_its_group_little_precision(format):
    """Rounded without the rotation, the other activations would be off by a quarter."""
    x, weight = torch.randn(50, 32), torch.randn(64, 32)
    x[:, 5] = 100
    codes, scales = op_named(f"quantize[{format}]")(weight)
    with pinned(f"cpu-{VARIANTS[-1]}"):
        ours = op_named(f"linear[{format}]")(x, codes, scales, outputs=64)
    exact = x.double() @ decoded(codes, scales, 64, 32).T
    assert (ours - exact).std() < 0.06 * 32**0.5


@pytest.mark.parametrize("format", FORMATS)
def test_every_variant_stores_the_same_bits_and_fits_as_well_as_the_reference(threads, format):
    weight, name, found = torch.randn(100, 700) ** 3, f"quantize[{format}]", []
    for count, kernel in enumerate(["reference", *(f"cpu-{v}" for v in runnable_variants())], 1):
        torch.set_num_threads(count)
        with ops.pin(name, kernel):
            found.append(decoded(*op_named(name)(weight), 100, 700))
    reference, first, *others = found
    assert all(torch.equal(first, other) for other in others)
    assert error(first, weight) == pytest.approx(error(reference, weight), rel=0.01)
