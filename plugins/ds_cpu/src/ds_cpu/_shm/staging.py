"""Fitting the caller's tensors, of any layout, to a transport that takes contiguous memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ds_cpu._shm import arguments, calls
from ds_cpu._shm.calls import Exchange


def stage(exchange: Exchange, pieces: int) -> Exchange:
    """The same exchange on plain memory. Each side is one tensor, or `pieces` if it is divided."""
    terms, sources, targets, sent, received = exchange
    in_place = targets is sources
    if len(sources) > 1 and not (len(sources) == pieces and terms.kind in calls.SEND_PIECES):
        sources = [torch.cat([source.detach().flatten() for source in sources])]
    elif not all(map(is_plain, sources)):
        sources = [source if is_plain(source) else _copy_of(source) for source in sources]
    if in_place:
        targets = sources
    elif len(targets) > 1 and not (len(targets) == pieces and terms.kind in calls.RECEIVE_PIECES):
        targets = [targets[0].new_empty(sum(target.numel() for target in targets))]
    elif not all(map(is_plain, targets)):
        targets = [t if is_plain(t) else t.new_empty(t.shape) for t in targets]
    return Exchange(terms, sources, targets, sent, received)


def write_back(targets: Sequence[Tensor], staged: Sequence[Tensor]) -> None:
    if staged is targets:
        return
    if len(staged) != len(targets):
        staged = staged[0].split([target.numel() for target in targets])
    with torch.inference_mode():  # the caller's tensors may have been made in it
        for target, result in zip(targets, staged, strict=True):
            # Through `data`, so that the version counter moves only where `dispatch` says so.
            if result is not target:
                arguments.check_memory(target)
                target.data.copy_(result.view(target.shape))


def with_own_sources(exchange: Exchange) -> Exchange:
    """For an exchange whose targets lie over its sources."""
    return exchange._replace(sources=[_copy_of(source) for source in exchange.sources])


def pinned(exchange: Exchange) -> Exchange:
    """The exchange on aliases, which hold on to the memory even after `tensor.data = other`."""
    sources = [source.detach() for source in exchange.sources]
    in_place = exchange.targets is exchange.sources
    targets = sources if in_place else [target.detach() for target in exchange.targets]
    return exchange._replace(sources=sources, targets=targets)


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
