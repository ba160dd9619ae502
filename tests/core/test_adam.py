"""FusedAdam computes what torch.optim does."""

import inspect

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ds_accel import ops
from ds_accel.optim import FusedAdam, FusedAdamW
from support.adam import DTYPES, Twins, assert_identical, make_params, set_grads, snapshot
from support.processes import run_python

PAIRS = [(FusedAdam, torch.optim.Adam), (FusedAdamW, torch.optim.AdamW)]
LAYOUTS = {
    "contiguous": lambda t: t,
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "strided": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
}


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_arguments_and_defaults_are_torchs(ours, theirs):
    def described(kind):
        return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]

    assert described(ours)[:-1] == described(theirs)
    assert ours(make_params()).defaults == theirs(make_params()).defaults
    assert isinstance(ours(make_params()), theirs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.05, "weight_decay": 0.125, "maximize": True},
        {"lr": 0.05, "amsgrad": True, "betas": (0.5, 0.6)},
        {"lr": torch.tensor(0.03125), "betas": (0.0, 0.0), "eps": 1e-3},
    ],
)
def test_matches_float64(adam_kernel, dtype, ours, theirs, options):
    Twins(make_params(dtype=dtype), ours, theirs, **options).run()


def test_eps_is_in_the_right_place(adam_kernel):
    Twins(make_params(), lr=0.1).run(scale=1e-7)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(0, 200), st.sampled_from(DTYPES)), min_size=1, max_size=6),
    st.lists(st.integers(0, 63), min_size=1, max_size=6),
    st.booleans(),
)
def test_each_parameter_counts_its_own_steps(adam_kernel, entries, presence, amsgrad):
    torch.manual_seed(0)
    params = [make_params([(size,)], dtype)[0] for size, dtype in entries]
    twins = Twins(params, lr=0.01, amsgrad=amsgrad, clip=2.0)
    for mask in presence:
        for bit, param in enumerate(params):
            param.grad = torch.randn_like(param) if mask >> bit & 1 else None
        twins.step()
    twins.check()


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(adam_kernel, dtype, layout):
    param = LAYOUTS[layout](torch.randn(2, 3, 4, 5).to(dtype)).requires_grad_()
    twins = Twins([param], lr=0.1, clip=1.0)
    for arrange in [*LAYOUTS.values(), lambda t: t[:1].expand_as(t)]:
        param.grad = arrange(torch.randn(param.shape).to(dtype))
        twins.step()
    twins.check()


def test_interleaved_views_each_get_their_own_update(adam_kernel):
    base = torch.randn(30)
    untouched = base[2::3].clone()
    Twins([base[0::3].requires_grad_(), base[1::3].requires_grad_()], lr=0.1).run()
    assert torch.equal(base[2::3], untouched)


def test_complex_parameters(adam_kernel):
    twins = Twins(make_params([(5, 3)], torch.complex64), lr=0.1, amsgrad=True, clip=1.0)
    twins.run()
    twins.params[0].grad = twins.params[0].grad.conj()
    twins.step()
    twins.check()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("grad_dtype", DTYPES)
def test_gradients_of_another_dtype(adam_kernel, dtype, grad_dtype):
    twins = Twins(make_params([(77,)], dtype), lr=0.1, clip=1.0)
    twins.params[0].grad_dtype = grad_dtype
    twins.params[0].grad = torch.randn(77).to(grad_dtype)
    twins.step()
    twins.check()


def test_groups_and_schedulers(adam_kernel):
    twins = Twins(make_params([(9,)]), FusedAdamW, torch.optim.AdamW, clip=1.0)
    twins.run(1)
    twins.params += make_params([(4,)])
    twins.exact.append(twins.params[1].detach().double().requires_grad_())
    schedulers = []
    for optimizer, params in [(twins.ours, twins.params), (twins.oracle, twins.exact)]:
        optimizer.add_param_group({"params": params[1], "weight_decay": 0.5, "amsgrad": True})
        schedulers.append(torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], 10))
    for _ in range(6):
        twins.run(1)
        for scheduler in schedulers:
            scheduler.step()


def test_every_kind_of_hook_and_the_profiler_see_a_step():
    param = torch.ones(3, requires_grad=True)
    param.grad, optimizer, calls = torch.ones(3), FusedAdamW([param]), []
    optimizer.step()
    for register in (
        *(optimizer.register_step_pre_hook, optimizer.register_step_post_hook),
        *(register_optimizer_step_pre_hook, register_optimizer_step_post_hook),
    ):
        with register(lambda *_: calls.append(int(optimizer.state[param]["step"]))):
            optimizer.step()
    assert calls == [1, 3, 3, 5]
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#FusedAdamW.step" in [event.name for event in profile.events()]


def test_closures_and_hooks():
    param, calls = torch.tensor([3.0], requires_grad=True), []
    optimizer = FusedAdamW([param], lr=0.5, weight_decay=0)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss.detach()

    assert (float(optimizer.step(closure)), param.item()) == (9, pytest.approx(2.5))
    assert calls == [1]


@pytest.mark.parametrize("key", [None, "exp_avg", "exp_avg_sq", "step"])
def test_autograd_notices_the_update(adam_kernel, key):
    twins = Twins(make_params([(3,)]))
    twins.run(1)
    stale = (
        twins.params[0]
        * (twins.ours.state[twins.params[0]][key] if key else twins.params[0]).detach()
    ).sum()
    twins.run(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_compiled_training_step(adam_kernel):
    twins = Twins(make_params([(9,)]), lr=0.1)
    twins.ours.step = torch.compile(twins.ours.step, backend="eager")
    twins.run()


def test_first_use_does_not_import_torchs_compiler():
    done = run_python("""
        import sys, torch
        from ds_accel.optim import FusedAdamW
        param = torch.ones(3, requires_grad=True)
        param.grad = torch.ones(3)
        optimizer = FusedAdamW([param], max_grad_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        print("torch._dynamo" in sys.modules, param.grad)
    """)
    assert done.stdout == "False None\n"


def test_the_op_alone(adam_kernel):
    param, first, second, step = torch.ones(2), torch.zeros(2), torch.zeros(2), torch.zeros(())
    tensors = ops.AdamTensors([param], [torch.tensor([6.0, -8.0])], [first], [second], [step])
    outcome = ops.adam(tensors, ops.AdamConfig(lr=0.5), grad_scale=torch.tensor(2.0))
    assert (float(outcome.grad_norm), float(step)) == (5, 1)
    assert [*param, *first] == pytest.approx([0.5, 1.5, 0.3, -0.4])
    with pytest.raises(ValueError, match="1 params but 0 steps"):
        ops.adam(tensors._replace(steps=[]), ops.AdamConfig())


def spoil_sparse(optimizer, param):
    param.grad = param.grad.to_sparse()


def spoil_shape(optimizer, param):
    param.grad.data = torch.ones(2)


def spoil_state(optimizer, param):
    optimizer.state[param]["exp_avg"].resize_(2)


def spoil_state_in_its_own_memory(optimizer, param):
    moment = optimizer.state[param]["exp_avg"]
    moment.data = moment.data.view(torch.int32)


def spoil_by_freeing_state(optimizer, param):
    optimizer.state[param]["exp_avg"] = torch.zeros(8)
    optimizer.step(), optimizer.step()
    optimizer.state[param]["exp_avg"].data = torch.empty(0)


def spoil_storage(optimizer, param):
    param.grad.untyped_storage().resize_(0)


def spoil_a_view(optimizer, param):
    param.grad = torch.ones(16)[8:]
    optimizer.step()
    spoil_storage(optimizer, param)


def spoil_across_groups(optimizer, param):
    base = torch.ones(24)
    optimizer.param_groups[0]["params"][0].data, param.data = base[:16:2], base[::3]


def spoil_by_expanding(optimizer, param):
    param.data = torch.ones(1).expand(8)


def spoil_by_repeating(optimizer, param):
    optimizer.param_groups[1]["params"].append(param)


def spoil_lr(optimizer, param):
    optimizer.param_groups[1]["lr"] = float("nan")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_sparse, "sparse"),
        (spoil_shape, "gradient of parameter 0 of group 1 has shape"),
        (spoil_state, "exp_avg of parameter 0 of group 1 has shape"),
        (spoil_state_in_its_own_memory, "exp_avg of parameter 0 of group 1 is torch.int32"),
        (spoil_by_freeing_state, "exp_avg of parameter 0 of group 1 has shape"),
        (spoil_storage, "freed"),
        (spoil_by_expanding, "share memory"),
        (spoil_by_repeating, "list each tensor once"),
        (spoil_a_view, "freed"),
        (spoil_across_groups, "share memory"),
        (spoil_lr, "lr must be finite"),
    ],
)
@pytest.mark.parametrize("steps", [1, 3])  # from the second on, a batch has one guard
def test_bad_input_in_a_later_group_raises_before_any_change(spoil, message, steps):
    params = make_params([(8,), (8,)])
    optimizer = FusedAdam([{"params": [param]} for param in params])
    set_grads(params)
    for _ in range(steps):
        optimizer.step()
    spoil(optimizer, params[1])
    before = snapshot(optimizer)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"betas": (0.9, 1.0)},
        {"differentiable": True},
        *({"max_grad_norm": value} for value in (-1, float("nan"), "1")),
    ],
)
def test_bad_options_raise(options):
    with pytest.raises(ValueError):
        FusedAdam(make_params(), **options)


def test_clipping_cannot_be_set_for_one_group():
    with pytest.raises(ValueError, match="spans all groups"):
        FusedAdam([{"params": make_params(), "max_grad_norm": 1.0}])
