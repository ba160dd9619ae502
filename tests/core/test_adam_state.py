"""Master weights, state dicts, and state that the user changes between steps."""

import copy
import io
import pickle
import weakref

import pytest
import torch

from ds_accel.optim import FusedAdam, FusedAdamW
from support.adam import DTYPES, Twins, assert_identical, make_params, set_grads, snapshot


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def advance(optimizer, steps, seed):
    torch.manual_seed(seed)
    for _ in range(steps):
        set_grads(optimizer.param_groups[0]["params"])
        optimizer.step()


def clones(params):
    return [param.detach().clone().requires_grad_() for param in params]


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_small_updates_add_up(adam_kernel, dtype):
    param = torch.ones(20, dtype=dtype, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = FusedAdam([param], lr=1e-4)
    for _ in range(200):
        optimizer.step()
    assert torch.equal(param, torch.full_like(param, 0.98))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_weights_written_by_the_user_replace_the_master(adam_kernel, dtype):
    twins = Twins(make_params([(50,)], dtype), lr=1e-2)
    twins.run()
    twins.params[0].data[::2] = 5  # through .data, which leaves no trace in the version counter
    twins.exact[0].data[::2] = 5
    twins.run()


@pytest.mark.parametrize("dtype", DTYPES)
def test_resume_is_bit_exact_and_keeps_dtypes(adam_kernel, dtype):
    params = make_params(dtype=dtype)
    first = FusedAdamW(params, amsgrad=True, max_grad_norm=1.0)
    advance(first, 3, seed=1)
    second = FusedAdamW(clones(params), lr=9.0, max_grad_norm=1.0)
    second.load_state_dict(through_a_file(first.state_dict()))
    third = copy.deepcopy(first)
    assert {t.dtype for state in second.state.values() for t in state.values()} == {torch.float32}
    for optimizer in (first, second, third):
        advance(optimizer, 3, seed=2)
    assert_identical(snapshot(second), snapshot(first))
    assert_identical(snapshot(third), snapshot(first))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("direction", [1, -1])
def test_state_dicts_move_both_ways(dtype, fused, direction):
    source_kind, target_kind = [FusedAdamW, torch.optim.AdamW][::direction]
    params = make_params([(33,), (4, 5)], dtype)
    source = source_kind(params, lr=0.1, amsgrad=True, fused=fused)
    advance(source, 3, seed=1)
    target = target_kind(clones(params))
    target.load_state_dict(through_a_file(source.state_dict()))
    for optimizer in (source, target):
        advance(optimizer, 2, seed=2)
    tolerance = 1e-6 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(snapshot(target)[0], snapshot(source)[0], rtol=0, atol=tolerance)


def test_loading_shares_no_memory_and_runs_hooks_around_whole_state():
    params = make_params([(5,)], torch.bfloat16)
    source, target, seen = FusedAdam(params), FusedAdam(clones(params)), []
    advance(source, 1, seed=1)
    before = snapshot(source)
    target.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    target.register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    target.load_state_dict(source.state_dict())
    advance(target, 1, seed=2)
    assert_identical(snapshot(source), before)
    assert seen == [1, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FusedAdam(make_params([(5,), (7,)])), r"parameter 1 is shape \(7,\)"),
        (lambda: FusedAdam(make_params([(5,)])), "doesn't match"),
        (lambda: torch.optim.SGD(make_params([(5,), (6,)]), momentum=0.9), "is it Adam's"),
    ],
)
def test_a_wrong_state_dict_changes_nothing(make, message):
    optimizer, other = FusedAdam(make_params([(5,), (6,)])), make()
    advance(optimizer, 2, seed=1)
    advance(other, 1, seed=1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(other.state_dict())
    assert_identical(snapshot(optimizer), before)


def move_the_weights(optimizer, param):
    param.data = param.data.clone()


def transpose_in_place(optimizer, param):
    param.data = param.data.t()


def replace_a_moment(optimizer, param):
    optimizer.state[param]["exp_avg"] = torch.ones_like(param)


def repoint_a_moment(optimizer, param):
    optimizer.state[param]["exp_avg_sq"].data = torch.ones_like(param)


def transpose_a_moment(optimizer, param):
    moment = optimizer.state[param]["exp_avg"]
    moment.data = moment.data.t()


def swap_the_weights(optimizer, param):
    torch.utils.swap_tensors(param, (param.detach() * 2).requires_grad_())


def rewind_the_step(optimizer, param):
    optimizer.state[param]["step"].fill_(1)


def clear_the_state(optimizer, param):
    optimizer.state.clear()


@pytest.mark.parametrize(
    "edit",
    [
        move_the_weights,
        transpose_in_place,
        replace_a_moment,
        repoint_a_moment,
        transpose_a_moment,
        swap_the_weights,
        rewind_the_step,
        clear_the_state,
    ],
)
def test_no_cached_pointer_outlives_an_edit(adam_kernel, edit):
    twins = Twins(make_params([(6, 6)]), lr=0.1)
    twins.run()
    edit(twins.ours, twins.params[0])
    edit(twins.oracle, twins.exact[0])
    twins.run()


def test_a_model_cast_between_steps(adam_kernel):
    twins = Twins(make_params([(20,)]), lr=0.1)
    for dtype in (torch.float32, torch.bfloat16, torch.float32):
        twins.params[0].grad = None
        twins.params[0].data = twins.params[0].data.to(dtype)
        twins.exact[0].data = twins.params[0].data.double()
        twins.run(2)


def test_the_optimizer_keeps_no_dropped_tensor_alive(adam_kernel):
    twins = Twins(make_params([(20,)]), clip=1.0)
    twins.run()
    param = twins.params[0]
    dropped = [weakref.ref(param.grad), weakref.ref(twins.ours.state[param]["exp_avg"])]
    twins.ours.zero_grad()
    twins.ours.state.clear()
    assert [reference() for reference in dropped] == [None, None]


def test_pickled_state_is_no_larger_than_its_values():
    optimizer = FusedAdam(make_params([(1024,)] * 50))
    advance(optimizer, 1, seed=1)
    assert len(pickle.dumps(optimizer.state_dict())) < 1.2 * 50 * 2 * 4096


def test_state_loaded_in_inference_mode_can_be_updated():
    twins = Twins(make_params([(5,)]))
    twins.run(1)
    with torch.inference_mode():
        twins.ours.load_state_dict(through_a_file(twins.ours.state_dict()))
    twins.run(1)


def test_parameters_that_take_turns_are_not_validated_again(adam_kernel):
    twins = Twins(make_params([(5,), (6,), (0,)]), clip=1.0)
    twins.run(1)
    entries = dict(twins.ours._planner._entries)
    for idle in twins.params:
        set_grads(twins.params)
        idle.grad, version = None, idle._version
        twins.step()
        assert idle._version == version
    twins.check()
    assert twins.ours._planner._entries == entries
