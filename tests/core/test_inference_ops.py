"""The fronts of the inference ops, and the references that other devices run."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from ds_accel import ops
from ds_accel.conformance import cases_of
from support.plugins import built_in_ops

SUBJECTS = [
    (name, dtype) for name, op in built_in_ops().items() if name != "adam" for dtype in op.checked
]


@pytest.mark.parametrize(("op", "dtype"), SUBJECTS, ids=str)
def test_the_references_meet_their_own_contracts(op, dtype):
    with ops.pin(op, "reference"):
        for case in cases_of(built_in_ops()[op]).values():
            case(torch.device("cpu"), dtype)
        assert ops.selected_kernel(op, "cpu", dtype) == "reference"


@pytest.mark.parametrize("rows", [0, 5])
def test_row_ops_take_any_layout_and_leave_their_inputs_alone(rows):
    x, residual = torch.randn(2, 3, 12, rows).transpose(2, 3)
    (bias, weight, shift), matrix = torch.randn(12, 3).t(), torch.randn(12, 7).t()
    before, total = (x.clone(), residual.clone()), x + bias + residual
    assert_close(ops.layer_norm(x, weight, shift), functional.layer_norm(x, [12], weight, shift))
    normed = functional.layer_norm(total, [12], weight, shift)
    assert_close(ops.add_layer_norm(x, bias, residual, weight, shift), (normed, total))
    assert_close(ops.bias_gelu(x, bias), functional.gelu(x + bias, approximate="tanh"))
    assert_close(ops.linear(x, matrix), x @ matrix.t())
    assert_close((x, residual), before, rtol=0, atol=0)


def test_no_result_depends_on_the_threads(threads):
    results = []
    for count in (1, 3):
        threads(count)
        torch.manual_seed(0)
        results.append(
            [ops.linear(torch.randn(rows, 300), torch.randn(77, 300)) for rows in (2, 40)]
        )
    assert_close(*results, rtol=0, atol=0)


ones = torch.ones


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (ops.linear, (ones(2, 3), ones(4, 5)), r"x has shape \(2, 3\)"),
        (ops.linear, (ones(2, 3).half(), ones(4, 3)), "x is torch.float16"),
        (ops.linear, (ones(2, 3), ones(4, 3, requires_grad=True)), "requires a gradient"),
        (ops.layer_norm, (ones(2, 3), ones(3), ones(3), -1.0), "eps"),
        (ops.layer_norm, (ones(2, 3), ones(3).double(), ones(3)), "float64"),
        (ops.bias_gelu, (ones(()), ones(1)), "dimensions"),
    ],
)
def test_bad_input(op, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        op(*arguments)
