"""Fused clipping, unscaling and skipping."""

import math

import pytest
import torch

from ds_accel.optim import FusedAdam
from support.adam import DTYPES, Twins, assert_identical, make_params, set_grads, snapshot, wide


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("clip", [0.5, 1e6])
def test_clipping_matches_torch_and_leaves_gradients_alone(adam_kernel, dtype, clip):
    twins = Twins(make_params(dtype=dtype), clip=clip, lr=0.01, weight_decay=0.125)
    twins.run()
    grads = [param.grad.clone() for param in twins.params]
    twins.step()
    assert_identical([param.grad for param in twins.params], grads)
    assert float(twins.ours.grad_norm) == pytest.approx(float(twins.norm), rel=1e-6)
    assert not twins.ours.step_skipped


def test_huge_finite_gradients_are_clipped_not_skipped(adam_kernel):
    Twins(make_params(), clip=1.0, lr=0.01).run(scale=1e25)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("limit", [1.0, math.inf])
def test_a_non_finite_gradient_skips_every_group(adam_kernel, dtype, poison, limit):
    params = make_params(dtype=dtype)
    groups = [{"params": params[:3]}, {"params": params[3:]}]
    optimizer = FusedAdam(groups, amsgrad=True, weight_decay=0.1, max_grad_norm=limit)
    set_grads(params)
    optimizer.step()
    before = snapshot(optimizer)
    params[-1].grad[-1] = poison
    optimizer.step()
    assert optimizer.step_skipped
    assert_identical(snapshot(optimizer), before)
    set_grads(params)
    optimizer.step()
    assert not optimizer.step_skipped
    assert {float(state["step"]) for state in optimizer.state.values()} == {2}


def test_without_either_a_nan_spreads_as_in_torch(adam_kernel):
    param = torch.ones(2, requires_grad=True)
    param.grad = torch.tensor([math.nan, 1])
    optimizer = FusedAdam([param], amsgrad=True)
    optimizer.step()
    assert param.isnan().tolist() == [True, False]
    assert optimizer.grad_norm is None and not optimizer.step_skipped


@pytest.mark.parametrize(
    ("dtype", "unscale_first"),
    [(torch.float32, False), (torch.float32, True), (torch.float16, False)],
)
@pytest.mark.parametrize("clip", [None, 1.0])
def test_grad_scaler(adam_kernel, dtype, unscale_first, clip):
    twins = Twins(make_params([(40,)], dtype), clip=clip, lr=0.01)
    (param,), (exact,) = twins.params, twins.exact
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    for overflow in (False, True, False):
        slope = torch.randn_like(param) * (math.inf if overflow else 1)
        twins.ours.zero_grad()
        scaler.scale((param * slope).float().sum()).backward()
        if unscale_first:
            scaler.unscale_(twins.ours)
        scaler.step(twins.ours)
        scaler.update()
        assert twins.ours.step_skipped == overflow
        if not overflow:
            exact.grad = wide(slope)
            torch.nn.utils.clip_grad_norm_(exact, clip or math.inf)
            twins.oracle.step()
    twins.check()
    assert scaler.get_scale() == 128


def test_a_step_that_raises_leaves_no_scale_behind():
    param = torch.ones(2, requires_grad=True)
    optimizer, scaler = FusedAdam([param]), torch.amp.GradScaler("cpu")
    scaler.scale(param.sum()).backward()
    optimizer.param_groups[0]["lr"] = math.nan
    with pytest.raises(ValueError, match="lr"):
        scaler.step(optimizer)
    scaler.update()
    optimizer.param_groups[0]["lr"] = 0.1
    scaler.step(optimizer)
    assert optimizer.state[param]["exp_avg"].tolist() == pytest.approx([0.1, 0.1])
