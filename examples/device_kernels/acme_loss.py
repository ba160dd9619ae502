"""The kernels of the fused loss, for the device of examples/new_device.

A real vendor would launch its own code on the tensors' addresses. Acme's memory is the host's, so
these compute there, with `to_host` standing for the launch.
"""

import torch
from torch import Tensor
from torch_acme.memory import to_host


def cross_entropy_forward(
    logits: Tensor, labels: Tensor, first: int, softcap: float, log_sums: Tensor, chosen: Tensor
) -> None:
    logits, labels, log_sums, chosen = map(to_host, (logits, labels, log_sums, chosen))
    scores = _capped(logits, softcap)
    log_sums.copy_(torch.logaddexp(log_sums, scores.logsumexp(1)))
    rows, columns = _labelled(labels - first, scores.shape[1])
    chosen[rows] = scores[rows, columns]


def cross_entropy_backward(
    logits: Tensor, labels: Tensor, first: int, softcap: float, log_sums: Tensor, grads: Tensor
) -> None:
    logits, labels, log_sums, grads = map(to_host, (logits, labels, log_sums, grads))
    scores = _capped(logits, softcap)
    slopes = (scores - log_sums[:, None]).exp()
    slopes[_labelled(labels - first, scores.shape[1])] -= 1
    if softcap:
        slopes *= 1 - (scores / softcap).square()
    logits.copy_(slopes * grads[:, None])


def _capped(logits: Tensor, softcap: float) -> Tensor:
    return (logits.float() / softcap).tanh() * softcap if softcap else logits.float()


def _labelled(columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The rows whose label is in this slice of the vocabulary, and the label's column in each."""
    (rows,) = ((columns >= 0) & (columns < width)).nonzero(as_tuple=True)
    return rows, columns[rows]
