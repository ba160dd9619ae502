"""prepare(optimizer=...), against the same optimizer in one plain process."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import ds_train
from ds_accel.optim import FusedAdamW
from support.adam import assert_identical
from support.models import Awkward, batch, gathered, loss_of
from support.ranks import run_ranks

STEPS, CLIP = 4, 0.25


def split(groups):
    params = [param for group in groups for param in group["params"]]
    return [p for p in params if p.ndim == 2], [p for p in params if p.ndim != 2]


def muon_and_adamw(groups, lr):
    matrices, rest = split(groups)
    return [optim.Muon(matrices, lr=lr), optim.AdamW(rest, lr=lr, eps=1e-3)]


class Together(optim.Optimizer):
    """How users join two optimizers themselves."""

    def __init__(self, groups, lr):
        matrices, rest = split(groups)
        self.inner = [optim.SGD(matrices, lr=lr, momentum=0.9), optim.Adafactor(rest, lr=lr)]
        super().__init__([group for part in self.inner for group in part.param_groups], {})

    def step(self, closure=None):
        for part in self.inner:
            part.step()


FACTORIES = {
    "SGD": functools.partial(optim.SGD, momentum=0.9, weight_decay=0.1),
    "Adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.125),
    "Adafactor": optim.Adafactor,
    "Muon and AdamW": muon_and_adamw,
    "together": Together,
}


def start(kind, stage, dtype=None, seed=0):
    torch.manual_seed(seed)
    model, optimizer = ds_train.prepare(
        Awkward(), stage, dtype, optimizer=FACTORIES[kind], lr=0.05, max_grad_norm=CLIP
    )
    return model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.7)


def advance(model, optimizer, scheduler, steps):
    for step in steps:
        loss_of(model, batch(step).chunk(2)[dist.get_rank()]).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return gathered(model)


def train_and_resume(rank, folder):
    results = {}
    for kind, stage in itertools.product(FACTORIES, range(4)):
        for dtype in [None, torch.bfloat16] if stage % 2 else [None]:
            first = start(kind, stage, dtype)
            advance(*first, range(2))
            ds_train.save_checkpoint(folder, *first[:2], extra=first[2].state_dict())
            ends = [advance(*first, range(2, STEPS))]
            for later in (stage,) if dtype else (stage, 3 - stage):
                second = start(kind, later, dtype, seed=1)
                second[2].load_state_dict(ds_train.load_checkpoint(folder, *second[:2]))
                ends.append(advance(*second, range(2, STEPS)))
            results[kind, stage, dtype] = ends, float(first[1].grad_norm)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(train_and_resume, 2, tmp_path_factory.mktemp("run"), DS_CPU_FAST_BF16="1")


def oracle(kind):
    torch.manual_seed(0)
    model = Awkward().double()
    begin = gathered(model)
    made = FACTORIES[kind](
        [{"params": [p for p in model.parameters() if p.requires_grad]}], lr=0.05
    )
    parts = made if isinstance(made, list) else [made]
    for step in range(STEPS):
        model.zero_grad()
        loss_of(model, batch(step)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        for part in parts:
            part.step()
            for group in part.param_groups:
                group["lr"] *= 0.7
    return begin, gathered(model), float(norm)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("kind", FACTORIES)
def test_clipping_scheduling_and_resuming(results, kind, stage):
    begin, end, exact_norm = oracle(kind)
    (straight, resumed, moved_stage), norm = results[0][kind, stage, None]
    tolerance = 0.25 if "Muon" in kind else 1e-3  # it magnifies bf16's rounding; see below
    assert norm == pytest.approx(exact_norm, rel=tolerance) and norm > CLIP
    for name, weights in itertools.product(end, [straight, moved_stage]):
        assert (weights[name] - end[name]).norm() <= tolerance * (end[name] - begin[name]).norm()
    assert_identical(resumed, straight)
    assert_identical(results[1][kind, stage, None][0][0], straight)
    if stage % 2:
        assert_identical(*results[0][kind, stage, torch.bfloat16][0][:2])


def on_exact_gradients(rank):
    """Those of a sum are small whole numbers, so that no order of addition changes them."""
    ends = []
    for stage in (None, *range(4)):
        torch.manual_seed(0)
        model = nn.Linear(7, 5)
        parts = muon_and_adamw([{"params": list(model.parameters())}], lr=0.1)
        if stage is not None:
            model, *parts = ds_train.prepare(model, stage, optimizer=muon_and_adamw, lr=0.1)
        for _ in range(3):
            x, slope = torch.randint(9, (6, 7)).float(), torch.randint(9, (6, 5))
            model.zero_grad()
            (model(x) * slope).sum().backward()
            for part in parts:
                part.step()
        ends.append(gathered(model))
    return ends


def test_muon_gives_the_bits_of_one_process_on_uneven_shards():
    ends = run_ranks(on_exact_gradients, 2)[1]
    assert_identical(ends[1:], ends[:-1])


def small_steps(rank):
    seen = []
    for stage, kind in itertools.product(range(4), [optim.SGD, Together]):
        net = nn.Linear(3, 3)
        nn.init.ones_(net.weight)
        model, optimizer = ds_train.prepare(
            net, stage, torch.bfloat16, optimizer=kind, lr=1e-3, max_grad_norm=float("inf")
        )
        optimizer.param_groups[0]["momentum"] = 0
        for step in range(22):
            if step == 1:
                net.weight.data.add_(1)  # wins over the master
            model(torch.full((3,), torch.inf if (step, rank) == (5, 1) else 1.0)).sum().backward()
            optimizer.step()
            assert optimizer.step_skipped == (step == 5)
            optimizer.zero_grad()
        seen.append(gathered(model)["weight"].unique().tolist())
    return seen


def test_updates_too_small_for_bf16_add_up_and_bad_steps_are_skipped():
    expected = torch.tensor(2 - 20 * 1e-3).bfloat16().item()
    assert run_ranks(small_steps, 2) == [[[expected]] * 8] * 2


def later_groups_and_searches(rank):
    moved = []
    for stage in range(4):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model, optimizer = ds_train.prepare(
            net, stage, params=net[0].parameters(), optimizer=muon_and_adamw, lr=0.1
        )
        optimizer.add_param_group({"params": net[1].parameters()})
        before = gathered(model)
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        moved.append(all((w != before[name]).all() for name, w in gathered(model).items()))

    model, optimizer = ds_train.prepare(
        nn.Linear(1, 1), optimizer=optim.LBFGS, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        (loss := (model(torch.tensor([rank + 1.0])) - (5 if rank else 3)).square().sum()).backward()
        return loss

    optimizer.step(closure)
    return moved, [param.item() for param in model.parameters()]


def test_groups_added_later_and_lbfgs_at_stage_0():
    for moved, line in run_ranks(later_groups_and_searches, 2):
        assert moved == [True] * 4 and line == pytest.approx([2, 1], abs=1e-3)


class Normalized(optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1e-2)
        super().step()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": optim.LBFGS}, "LBFGS.*stage 0"),
        ({"optimizer": optim.SparseAdam}, "sparse gradients"),
        ({"optimizer": Normalized, "stage": 1}, "Normalized cannot work on shards"),
        ({"optimizer": optim.Muon}, "2D"),
        ({"optimizer": ds_train.OneBitAdam}, "own communication"),
        ({"optimizer": optim.SGD, "offload": True}, "our Adam"),
        ({"optimizer": optim.SGD, "betas": (0.9, 0.9)}, "betas"),
        ({"optimizer": optim.SGD, "max_grad_norm": -1}, "max_grad_norm"),
        ({"optimizer": "sgd"}, "class or a function"),
        ({"optimizer": lambda groups: None}, "must give a torch optimizer"),
        ({"optimizer": lambda groups: optim.Muon(split(groups)[0])}, "nowhere"),
        ({"optimizer": lambda g: [FusedAdamW(g), FusedAdamW(g)]}, "more than once"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_changes(options, message):
    model = Awkward()
    before = gathered(model)
    with pytest.raises((ValueError, TypeError), match=message):
        ds_train.prepare(model, **{"stage": 3, "dtype": torch.bfloat16, **options})
    assert_identical(gathered(model), before)
    assert not dist.is_initialized()


def state_dict_round_trip(rank):
    pairs = [start("SGD", 0, torch.bfloat16)[:2] for _ in range(2)]
    loss_of(pairs[0][0], batch(0)).backward()
    pairs[0][1].step()
    pairs[1][1].load_state_dict(pairs[0][1].state_dict())
    return [optimizer.state_dict()["state"] for _, optimizer in pairs]


def test_a_state_dict_keeps_its_masters_in_fp32():
    ((saved, loaded),) = run_ranks(state_dict_round_trip, 1)
    assert_identical(loaded, saved)
    assert loaded[0]["master"].dtype == torch.float32
