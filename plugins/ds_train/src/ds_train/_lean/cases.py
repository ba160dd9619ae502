"""Cases for `lean_adamw`, against torch.optim in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ds_accel.conformance import Guards, require
from ds_accel.optim import UpdateRule, decode_lean_state
from ds_train._lean.contract import BFLOAT16_RULE, FLOAT32_RULE
from ds_train._lean.encoding import GROUP, grouped
from ds_train._lean.optimizer import LeanAdamW

_SIZES = (1, 45, 64, 2600)


class _AllLean(LeanAdamW):
    """Small tensors go to the kernel too, as a rank's shard of a large one may."""

    def rules_for(self, params: Any, group: dict[str, Any]) -> list[UpdateRule]:
        return [BFLOAT16_RULE if p.dtype == torch.bfloat16 else FLOAT32_RULE for p in params]


class _Trial:
    """Each step is compared with the oracle's from the same state. Every tensor has guards."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        sizes: tuple[int, ...] = _SIZES,
        offset: int = 0,
        clip: float | None = None,
        **settings: Any,
    ) -> None:
        self.guards, self.clip = Guards(device), clip
        self.place: Callable[[Tensor], Tensor] = lambda t: self.guards.around(t, offset)
        self.params = [self.place((torch.rand(n) * 2 - 1).to(dtype)) for n in sizes]
        self.settings = {"lr": 0.1, "weight_decay": 0.0, **settings}
        self.ours = _AllLean(self.params, max_grad_norm=clip, **self.settings)
        for param, rule in zip(self.params, self.ours.rules_for(self.params, {}), strict=True):
            self.ours.state[param] = {"step": self.guards.around(torch.zeros(1))[0]} | {
                key: self.place(torch.zeros(kind.shape_for(param), dtype=kind.dtype))
                for key, kind in rule.state.items()
            }

    def decoded(self, param: Tensor) -> dict[str, Tensor]:
        state = {key: value.cpu() for key, value in self.ours.state[param].items()}
        values = {"master": param.cpu(), **decode_lean_state(param.cpu(), state)}
        return {key: value.to(torch.float64, copy=True) for key, value in values.items()}

    def step(self, scale: Any = 1.0, idle: int | None = None, decades: int = 0) -> None:
        states = list(map(self.decoded, self.params))
        exact = [state.pop("master") for state in states]
        oracle = torch.optim.AdamW(exact, foreach=False, **self.settings)
        oracle.state.update(zip(exact, states, strict=True))
        for index, (param, twin) in enumerate(zip(self.params, exact, strict=True)):
            sizes = 0.1 ** (decades * (torch.arange(len(param)) % GROUP) / (GROUP - 1))
            grad = (torch.randn(len(param)) * sizes * scale).to(param.dtype)
            param.grad = None if index == idle else self.place(grad)
            twin.grad = None if index == idle else grad.double()
        self.ours.step()
        for param, twin in zip(self.params, exact, strict=True):
            if param.grad is not None and twin.grad is not None:
                require(torch.equal(param.grad.cpu().double(), twin.grad), "it wrote to a gradient")
        if self.clip:
            norm = float(torch.nn.utils.clip_grad_norm_(exact, self.clip))
            found = math.nan if self.ours.grad_norm is None else float(self.ours.grad_norm)
            require(math.isclose(found, norm, rel_tol=1e-5), f"the norm is {found}, not {norm}")
        oracle.step()
        self.guards.check()
        for param, twin in zip(self.params, exact, strict=True):
            self._compare(param, twin, oracle.state[twin])

    def _compare(self, param: Tensor, weight: Tensor, expected: dict[str, Tensor]) -> None:
        found = self.decoded(param)
        require(bool(found["step"] == expected["step"]), "the step count is wrong")
        gap = 2**-15 if param.dtype == torch.bfloat16 else 2**-22
        _within("the weight", found["master"], weight, weight.abs() * gap + 1e-6)
        # A group's codes span its values, so the gaps follow from its range.
        squares = grouped(expected["exp_avg_sq"])
        highest = squares.amax(1, keepdim=True)
        octaves = (highest / squares.where(squares > 0, highest).amin(1, keepdim=True)).log2()
        gaps = ((octaves.nan_to_num() + 1) / 120).clamp(min=2**-7) + 1e-5
        _within("exp_avg_sq", grouped(found["exp_avg_sq"]), squares, squares * gaps)
        roots, exp_avg = grouped(found["exp_avg_sq"]).sqrt(), grouped(expected["exp_avg"])
        largest = (exp_avg / roots).nan_to_num().abs().amax(1, keepdim=True)
        _within("exp_avg", grouped(found["exp_avg"]), exp_avg, roots * (largest / 31 + 1e-6))

    def everything(self) -> list[Tensor]:
        state = [tensor for entry in self.ours.state.values() for tensor in entry.values()]
        return [tensor.to("cpu", copy=True) for tensor in (*self.params, *state)]


def _within(what: str, actual: Tensor, expected: Tensor, allowed: Tensor) -> None:
    wrong = ~((actual - expected).abs() <= allowed)
    if wrong.any():
        require(False, f"{what} is {actual[wrong][0]:.7g}, not {expected[wrong][0]:.7g}")


def _with(
    scales: tuple[float, ...] = (1, 1), decades: int = 0, **options: Any
) -> Callable[..., None]:
    def case(device: torch.device, dtype: torch.dtype) -> None:
        trial = _Trial(device, dtype, **options)
        for scale in scales:
            trial.step(scale, decades=decades)

    return case


def _own_step_counts(device: torch.device, dtype: torch.dtype) -> None:
    trial = _Trial(device, dtype)
    trial.step(idle=1)
    trial.step(idle=3)


def _some_gradients_zero(device: torch.device, dtype: torch.dtype) -> None:
    trial = _Trial(device, dtype, sizes=(128,))
    places = torch.arange(128)
    for _ in range(2):
        trial.step((places % 3 > 0) & (places < 96))


def _user_writes(device: torch.device, dtype: torch.dtype) -> None:
    trial = _Trial(device, dtype, sizes=(640,))
    trial.step()
    written = torch.tensor([0.0, -0.0, 1.0, -3e-30, -math.inf], dtype=dtype).repeat(128)
    trial.params[0].data.copy_(written)
    trial.ours.param_groups[0]["lr"] = 0.0
    trial.ours.step()
    require(torch.equal(trial.params[0].cpu(), written), "a remainder moved a written weight")


def _tensor_lr(device: torch.device, dtype: torch.dtype) -> None:
    trial = _Trial(device, dtype, lr=0.125, weight_decay=0.25)
    trial.ours.param_groups[0]["lr"] = torch.tensor(0.125, device=device)
    trial.step()


def _non_finite(device: torch.device, dtype: torch.dtype) -> None:
    trial = _Trial(device, dtype, sizes=(45, 600), clip=1e3, weight_decay=0.25)
    trial.step()
    before = trial.everything()
    for poison in (math.inf, math.nan):
        grad: Any = trial.params[-1].grad
        grad[-1] = poison
        trial.ours.step()
        require(trial.ours.step_skipped, f"a gradient of {poison} was not noticed")
        require(all(map(torch.equal, trial.everything(), before)), "a skipped step changed state")


def _bad_gradients_stay_in_place(device: torch.device, dtype: torch.dtype) -> None:
    trial = _Trial(device, dtype, sizes=(GROUP,))
    param, start = trial.params[0], trial.decoded(trial.params[0])["master"]
    for first in ([math.nan, math.inf, 1e30], [1.0] * 3):
        param.grad = trial.place(torch.tensor(first + [1.0] * (GROUP - 3), dtype=dtype))
        trial.ours.step()
    moved = start - trial.decoded(param)["master"]
    require(bool(moved[:2].isnan().all()), "a non-finite gradient left its weight finite")
    require(bool(moved[2] == 0), "a weight moved after its exp_avg_sq had overflowed")
    require(bool(((moved[3:] - 0.2).abs() < 0.05).all()), "a bad gradient spoiled its group")


def _changes_below_a_gap(device: torch.device, dtype: torch.dtype) -> None:
    """Rounding to nearest would lose each of these changes."""
    trial = _Trial(device, dtype, sizes=(1024,), lr=2e-6, betas=(0.999, 0.999))
    param = trial.params[0]
    param.data.fill_(0.75)
    param.grad = trial.place((torch.rand(1024) + 0.5).to(dtype))
    trial.ours.step()
    before = trial.decoded(param)
    param.grad.zero_()
    for _ in range(8):
        trial.ours.step()
    after = trial.decoded(param)
    for key in ("exp_avg", "exp_avg_sq"):
        lost = 1 - float((after[key] / before[key]).mean())
        require(0.004 < lost < 0.012, f"{key} decayed by {lost:.2%} in eight steps, not 0.8%")
    moved = float((before["master"] - after["master"]).mean())
    exact = 2e-6 * sum(step**-0.5 for step in range(2, 10))
    require(0.5 < moved / exact < 1.5, f"small updates added up to {moved:.2g}, not {exact:.2g}")


CASES = {
    "several tensors": _with(sizes=(*_SIZES, 17_011)),
    "eps": _with((1e-4, 1e-4), eps=1e-4),
    "decay and maximize": _with(weight_decay=0.25, maximize=True, betas=(0.5, 0.9)),
    "tiny gradients": _with((1e-12, 1e-12), eps=1e-15),
    "magnitudes that differ in a group": _with(decades=9),
    "gradients that fall": _with((1, 1e-5, 0)),
    "some gradients zero": _some_gradients_zero,
    "clipping, unaligned": _with((1, 0.25), offset=1, clip=32.0),
    "step counts": _own_step_counts,
    "weights written by the user": _user_writes,
    "tensor lr": _tensor_lr,
    "skipped steps": _non_finite,
    "bad gradients stay in place": _bad_gradients_stay_in_place,
    "changes below a gap": _changes_below_a_gap,
}
