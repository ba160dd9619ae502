"""Cases for `adam`, against torch.optim in float64."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ds_accel.conformance import Guards, require
from ds_accel.optim import FusedAdam
from ds_accel.tensors import move_in_place

_SIZES = (1, 7, 64, 131, 4099)
_TOLERANCE = 1e-4  # of the distance moved, and of the largest moment
# Some drivers compile eps into the graph, so their plugins may round it by this much.
_EPS_TOLERANCE = 0.03


class _Trial:
    """The kernel and the oracle, side by side. Every tensor that the kernel gets has guards."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        sizes: tuple[int, ...] = _SIZES,
        offset: int = 0,
        stride: int = 1,
        clip: float | None = None,
        **settings: Any,
    ) -> None:
        self.guards, self.clip = Guards(device), clip
        self.place: Callable[[Tensor], Tensor] = lambda t: self.guards.around(t, offset, stride)
        self.params = [self.place((torch.rand(n) * 2 - 1).to(dtype)) for n in sizes]
        self.exact = [_exact(param) for param in self.params]
        self.settings = settings = {"lr": 0.1, **settings}
        self.ours = FusedAdam(self.params, max_grad_norm=clip, **settings)
        self.oracle = torch.optim.Adam(self.exact, foreach=False, **settings)
        keys = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bool(settings.get("amsgrad"))
        for param in self.params:
            state = {key: self.place(torch.zeros(len(param))) for key in keys}
            if dtype != torch.float32:
                state["master"] = self.place(param.float().cpu())
            self.ours.state[param] = {**state, "step": self.guards.around(torch.zeros(1))[0]}

    def step(self, scale: float = 1.0, idle: int | None = None) -> None:
        loss_scale = float(getattr(self.ours, "grad_scale", 1))
        for index, (param, exact) in enumerate(zip(self.params, self.exact, strict=True)):
            # Away from zero, where Adam's direction would hang on the last bit.
            signs = torch.randint(2, param.shape) * 2 - 1
            grad = ((torch.rand(len(param)) + 0.5) * signs * scale).to(param.dtype)
            param.grad = None if index == idle else self.place(grad)
            exact.grad = None if index == idle else grad.double() / loss_scale
        given = [_exact(param.grad) for param in self.params if param.grad is not None]
        self.ours.step()
        after = [_exact(param.grad) for param in self.params if param.grad is not None]
        require(all(map(torch.equal, given, after)), "it wrote to a gradient")
        if self.clip:
            norm = float(torch.nn.utils.clip_grad_norm_(self.exact, self.clip))
            found = math.nan if self.ours.grad_norm is None else float(self.ours.grad_norm)
            require(math.isclose(found, norm, rel_tol=1e-5), f"the norm is {found}, not {norm}")
        self.oracle.step()

    def run(self, scales: tuple[float, ...] = (1, 1, 1), tolerance: float = _TOLERANCE) -> None:
        for scale in scales:
            self.step(scale)
        self.guards.check()
        for param, exact in zip(self.params, self.exact, strict=True):
            state = self.ours.state[param]
            weight = state.get("master", param)
            _compare(
                "the weight", weight, exact, tolerance * self.settings["lr"] * len(scales) + 3e-7
            )
            nearest = weight.cpu().to(param.dtype)
            require(
                torch.equal(nearest, param.cpu()), "a weight is not its master, rounded to nearest"
            )
            for key, expected in self.oracle.state[exact].items():
                _compare(key, state[key], expected, _TOLERANCE * float(expected.abs().max()))

    def everything(self) -> list[Tensor]:
        state = [tensor for entry in self.ours.state.values() for tensor in entry.values()]
        return [_exact(tensor) for tensor in (*self.params, *state)]


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to(torch.float64, copy=True)


def _compare(what: str, actual: Tensor, expected: Tensor, allowed: float) -> None:
    error = float((_exact(actual) - expected).abs().max())
    require(error <= allowed, f"{what} is off by {error:.2g}, where {allowed:.2g} is allowed")


def _with(scales: tuple[float, ...] = (1, 1, 1), **options: Any) -> Callable[..., None]:
    return lambda device, dtype: _Trial(device, dtype, **options).run(scales)


def _eps(device: torch.device, dtype: torch.dtype) -> None:
    _Trial(device, dtype, eps=1e-4).run((1e-4, 1e-4), _EPS_TOLERANCE)


def _own_step_counts(device: torch.device, dtype: torch.dtype) -> None:
    trial = _Trial(device, dtype)
    trial.step(idle=1)
    trial.step(idle=3)
    trial.run((1,))


def _user_writes(device: torch.device, dtype: torch.dtype) -> None:
    trial = _Trial(device, dtype)
    trial.step()
    trial.params[-1].data[::3] = trial.exact[-1][::3] = 2
    trial.run((1,))


def _tensor_lr(device: torch.device, dtype: torch.dtype) -> None:
    trial = _Trial(device, dtype, lr=0.125, weight_decay=0.25, decoupled_weight_decay=True)
    trial.ours.param_groups[0]["lr"] = torch.tensor(0.125, device=device)
    trial.run()


def _loss_scaling(device: torch.device, dtype: torch.dtype) -> None:
    trial = _Trial(device, dtype, clip=32.0)
    vars(trial.ours)["grad_scale"] = torch.tensor(16.0, device=device)  # as GradScaler sets it
    trial.run((16, 64, 4))


def _non_finite(device: torch.device, dtype: torch.dtype) -> None:
    trial = _Trial(device, dtype, clip=1e3, weight_decay=0.25, decoupled_weight_decay=True)
    trial.step()
    before = trial.everything()
    for poison in (math.inf, math.nan):
        grad: Any = trial.params[-1].grad
        grad[-1] = poison
        trial.ours.step()
        require(trial.ours.step_skipped, f"a gradient of {poison} was not noticed")
        require(
            all(map(torch.equal, trial.everything(), before)), "a skipped step changed something"
        )
    trial.run((1,))


def _training(device: torch.device, dtype: torch.dtype) -> None:
    """A model that is moved to the device, with gradients from autograd there."""
    model = torch.nn.Sequential(torch.nn.Linear(5, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
    inputs, exact = torch.randn(16, 5).to(dtype), copy.deepcopy(model.to(dtype)).double()
    for param in model.parameters():
        move_in_place(param, device, dtype)
    runs = [
        (model, FusedAdam(model.parameters(), lr=0.02, max_grad_norm=1e3), inputs.to(device)),
        (exact, torch.optim.Adam(exact.parameters(), lr=0.02), inputs.double()),
    ]
    losses = []
    for network, optimizer, x in runs:
        for _ in range(4):
            optimizer.zero_grad()
            (loss := (network(x) - 3).square().mean()).backward()
            optimizer.step()
        losses.append(loss.item())
    require(math.isclose(*losses, rel_tol=0.03), f"the loss is {losses[0]}, not {losses[1]}")


CASES = {
    "several tensors": _with(sizes=(*_SIZES, 20_011)),
    "eps": _eps,
    "L2 decay": _with(weight_decay=0.25),
    "decoupled decay": _with(weight_decay=0.25, decoupled_weight_decay=True),
    "small updates": _with(lr=1e-4),
    "amsgrad": _with((4, 0.25, 0.25), amsgrad=True, betas=(0.5, 0.5)),
    "maximize": _with(maximize=True, weight_decay=0.25, betas=(0.0, 0.9)),
    "clipping": _with((1, 4, 0.25), clip=32.0),
    "loss scaling": _loss_scaling,
    "unaligned": _with(offset=1, clip=32.0),
    "strided": _with(stride=2),
    "step counts": _own_step_counts,
    "weights written by the user": _user_writes,
    "tensor lr": _tensor_lr,
    "non-finite gradients": _non_finite,
    "training steps": _training,
}
