"""Rounding a matrix to int4 so that each column makes up for the errors of those before it.

This is GPTQ's method, in the form that needs one Cholesky factor and no inverse. With the inputs'
second moments as `L @ L.T`, a row of errors `e` costs `|e @ L|^2`. The columns are rounded from the
last to the first, so that each term of that sum is settled by one of them.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_models.formats import panels
from ds_models.formats.matrices import Quantized
from ds_models.formats.panels import GROUP, PANEL_ROWS, rotated

_BAND = 512  # rows of the moments that one product updates
_SHRINKAGE = 0.7  # times the root of inputs over tokens; measured on text that was held out
_DAMPING = 0.05  # of the median input's moment. The mean would be that of a few huge ones


class Moments:
    """Of the inputs of one or more matrices. Only the upper triangle is kept up."""

    def __init__(self, inputs: int) -> None:
        width = -(-inputs // GROUP) * GROUP
        self._sums: Tensor | None = torch.zeros(width, width)
        self.tokens = 0

    def add(self, x: Tensor) -> None:
        assert self._sums is not None
        x = pad(x.flatten(0, -2).float(), (0, len(self._sums) - x.shape[-1]))
        for first in range(0, x.shape[1], _BAND):
            band = x[:, first : first + _BAND].T.contiguous()
            self._sums[first : first + _BAND, first:] += band @ x[:, first:].contiguous()
        self.tokens += len(x)

    def factor(self) -> tuple[Tensor, Tensor]:
        """The groups in the order of their weight, and the Cholesky factor in that order."""
        if self._sums is not None:
            sums, self._sums = self._sums, None
            if not (diagonal := sums.diagonal()).isfinite().all():
                raise ValueError("its activations are not finite, so it cannot be calibrated")
            # Few tokens show correlations that other text lacks, so those are trusted less.
            floor = _DAMPING * diagonal.median() + 1e-8 * diagonal.max() + 1e-30
            diagonal.mul_(1 + _SHRINKAGE * math.sqrt(len(sums) / self.tokens)).add_(floor)
            order = diagonal.view(-1, GROUP).sum(1).argsort()
            sums = sums.triu_().add_(sums.triu(1).T)
            columns = torch.arange(len(sums)).view(-1, GROUP)[order].flatten()
            sums = sums[columns[:, None], columns]
            self._factor = order, torch.linalg.cholesky(sums)
        return self._factor


def round_with(moments: Moments, weight: Tensor, out: Quantized) -> None:
    order, factor = moments.factor()
    padding = 0, len(factor) - weight.shape[1], 0, -len(weight) % PANEL_ROWS
    # As [group, column, row]. Each group's weights are replaced by their errors.
    errors = pad(weight, padding).T.unflatten(0, (-1, GROUP))[order].float().contiguous()
    codes = torch.empty(errors.shape, dtype=torch.uint8)
    words = torch.empty(errors[:, 0].shape, dtype=torch.int16)
    hadamard = rotated(torch.eye(GROUP))
    for place in reversed(range(len(order))):
        own, later = slice(place * GROUP, (place + 1) * GROUP), slice((place + 1) * GROUP, None)
        carried = factor[later, own].T @ errors[place + 1 :].flatten(0, 1)
        wanted = errors[place] + torch.linalg.solve_triangular(
            factor[own, own].T, carried, upper=True
        )
        # One huge input makes the rotated moments nearly singular, which float32 cannot factor.
        turned = hadamard.double() @ factor[own, own].double()
        inside = torch.linalg.cholesky(turned @ turned.T).float()
        whole, word = _round_group(hadamard @ wanted / GROUP, inside)
        scale, zero = panels.scale_and_zero(word, 4)
        errors[place] -= hadamard @ ((whole - zero) * scale)
        codes[order[place]], words[order[place]] = whole, word
    whole, word = (x.unflatten(0, (-1, PANEL_ROWS)) for x in (codes.permute(2, 0, 1), words.T))
    panels.store(whole, word, out.codes, out.scales)


def _round_group(wanted: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """From [column, row]. Each candidate scale is tried in full, and a row keeps its best."""
    words = torch.stack([each[:, 0] for each in panels.int4_candidates(wanted.T.contiguous())])
    scale, zero = panels.scale_and_zero(words, 4)
    unrounded = (wanted[:, None] / scale + zero).flatten(1)
    errors, pull = unrounded.clone(), (factor / factor.diagonal()).T.contiguous()
    for k in reversed(range(GROUP)):
        target = torch.addmv(unrounded[k], errors[k + 1 :].T, pull[k, k + 1 :])
        errors[k] -= target.round_().clamp_(0, 15)
    costs = (factor.T @ errors).square_().sum(0).view_as(scale) * scale.square()
    best = costs.min(0, keepdim=True).indices
    codes = (unrounded - errors).view(GROUP, *scale.shape).gather(1, best.expand(GROUP, 1, -1))
    return codes[:, 0].round(), words.gather(0, best)[0]
