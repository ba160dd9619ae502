"""Where 8-bit state could go wrong slowly, against AdamW in float64 over thousands of steps."""

import pytest
import torch

from conftest import NATIVE_KERNELS
from ds_accel import ops
from ds_accel.optim import decode_lean_state
from ds_train import LeanAdamW

SIZE, STEPS = 4096, 3000
pytestmark = pytest.mark.parametrize("beta2", [pytest.param(0.95, marks=pytest.mark.soak), 0.999])


@pytest.fixture(autouse=True)
def _pinned(threads):
    """test_lean.py shows that the other kernels give the same bits."""
    threads(1)
    with ops.pin("lean_adamw", NATIVE_KERNELS[-1]):
        yield


class Pair:
    def __init__(self, beta2, lr=1e-4, start=0.02, **settings):
        self.start = (torch.randn(SIZE) * start if start < 1 else torch.rand(SIZE) + 1).bfloat16()
        self.param, self.exact = self.start.clone(), self.start.double()
        settings = {"lr": lr, "betas": (0.9, beta2), "weight_decay": 0.0, **settings}
        self.ours = LeanAdamW([self.param], **settings)
        self.oracle = torch.optim.AdamW([self.exact], **settings)
        self.drift = 0.3 * torch.randn(SIZE)

    def run(self, steps, scale):
        for step in range(steps):
            factor = scale(step) if callable(scale) else scale
            self.param.grad = ((torch.randn(SIZE) + self.drift) * factor).bfloat16()
            self.exact.grad = self.param.grad.double()
            self.ours.step()
            self.oracle.step()
        return self

    def state(self, key):
        return decode_lean_state(self.param, self.ours.state[self.param])[key].double()

    def error(self, among=slice(None)):
        """The distance between the two weights, as a share of how far the exact ones have gone."""
        gone = (self.exact - self.start)[among].norm()
        return float((self.state("master") - self.exact)[among].norm() / gone)

    def root_ratios(self):
        return (self.state("exp_avg_sq") / self.oracle.state[self.exact]["exp_avg_sq"]).sqrt()


@pytest.mark.parametrize(("scale", "eps"), [(1, 1e-8), (1e-7, 1e-8), (1e-15, 1e-20)])
def test_gradients_of_any_size(beta2, scale, eps):
    assert Pair(beta2, eps=eps).run(STEPS, scale).error() < 0.02


def test_magnitudes_that_differ_within_a_group(beta2):
    decades = torch.arange(SIZE) % 7
    pair = Pair(beta2, eps=1e-12).run(STEPS, 0.1**decades)
    for decade in range(7):
        assert pair.error(decades == decade) < 0.15, decade


@pytest.mark.parametrize("stride", [1, 2], ids=["all", "half of each group"])
def test_the_second_moment_follows_gradients_that_fall(beta2, stride):
    falls = torch.arange(SIZE) % stride == 0
    pair = Pair(beta2).run(500, 1).run(STEPS, torch.where(falls, 1e-3, 1))
    assert float(pair.root_ratios()[falls].mean()) == pytest.approx(1, abs=0.03)
    assert pair.error(falls) < 0.05


@pytest.mark.parametrize("width", [64, 12], ids=["whole groups", "rows that share groups"])
def test_rarely_used_embedding_rows(beta2, width):
    rows = torch.arange(SIZE) // width
    chances = 0.1 ** (torch.arange(SIZE) % 4)  # from every step to one in a thousand
    pair = Pair(beta2, weight_decay=0.01).run(STEPS, lambda _: (torch.rand(SIZE) < chances)[rows])
    for rarity in range(4):
        assert pair.error(rows % 4 == rarity) < 0.1, rarity


def test_updates_below_the_remainders_resolution_add_up(beta2):
    pair = Pair(beta2, lr=1e-6, start=1)  # a remainder counts in steps of 3e-5 here
    pair.drift = torch.full((SIZE,), 3.0)
    assert pair.run(STEPS, 1).error() < 0.05


def test_weight_decay_below_the_remainders_resolution_adds_up(beta2):
    assert Pair(beta2, start=1, weight_decay=0.01).run(STEPS, 0).error() < 0.05
