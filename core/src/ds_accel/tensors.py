"""Facts about a tensor's memory that decide whether a kernel may use its raw pointer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ds_accel._internals import add_one as add_one
from ds_accel._internals import is_zerotensor
from ds_accel._internals import layout_guard as layout_guard
from ds_accel._internals import local_shard as local_shard
from ds_accel._internals import version_representatives as version_representatives
from ds_accel._selection import accelerator_of

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

_HIGH_ADDRESS = 2**40


def widest_float(device: torch.device) -> torch.dtype:
    """float64, unless the device's plugin says that it has none."""
    accelerator = None if device.type == "cpu" else accelerator_of(device.type)
    has_it = accelerator is None or torch.float64 in accelerator.supported_dtypes()
    return torch.float64 if has_it else torch.float32


def move_in_place(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    """Change a parameter's or buffer's device and dtype. Whatever refers to it still does."""
    moved = tensor.detach().to(device, dtype)
    try:
        tensor.data = moved
    except RuntimeError:  # torch allows that only among the device types that it knows
        if isinstance(tensor, torch.nn.Parameter):
            moved = torch.nn.Parameter(moved, tensor.requires_grad)
        vars(moved).update(vars(tensor))
        torch.utils.swap_tensors(tensor, moved)


def check_plain(tensor: object, what: str) -> None:
    """Raise unless this is an ordinary strided tensor with its memory in place."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise TypeError(f"{what} is a {kind} tensor; only dense tensors are supported")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{what} is a {type(tensor).__name__}, which has no memory of its own")
    if tensor.is_meta:
        raise ValueError(f"{what} is on the meta device, so it has no values")
    if tensor.numel() and not is_zerotensor(tensor):
        needed = tensor.storage_offset() + _span(tensor)
        if tensor.untyped_storage().nbytes() < needed * tensor.element_size():
            raise ValueError(f"the memory of {what} has been freed")


def check_like(
    tensor: Tensor,
    what: str,
    shape: Sequence[int],
    device: torch.device,
    dtypes: tuple[torch.dtype, ...],
) -> None:
    check_plain(tensor, what)
    if tensor.shape != shape:
        raise ValueError(f"{what} has shape {tuple(tensor.shape)}, not {tuple(shape)}")
    if tensor.device != device:
        raise ValueError(f"{what} is on {tensor.device}, not {device}")
    if tensor.dtype not in dtypes:
        names = " or ".join(map(str, dict.fromkeys(dtypes)))
        raise TypeError(f"{what} is {tensor.dtype}, not {names}")


def check_writable(tensor: Tensor, what: str) -> None:
    if overlaps_itself(tensor):
        raise ValueError(f"{what} has elements that share memory, so it cannot be updated")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{what} was made in inference mode, so it cannot be updated")


def overlaps_itself(tensor: Tensor) -> bool:
    """True of expanded tensors and sliding windows, and of any whose dimensions interleave."""
    if tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in _steps(tensor):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


class _Region(NamedTuple):
    device: str
    start: int
    end: int
    is_written: bool
    tensor: Tensor
    what: str


def check_disjoint(
    written: Iterable[tuple[Tensor, str]], read: Iterable[tuple[Tensor, str]] = (), advice: str = ""
) -> None:
    """Raise if a written tensor has an element in common with any other. They may interleave."""
    named = list(written)
    count, named = len(named), [*named, *read]
    extents = [extent(tensor) for tensor, _ in named]
    if all(one[1] <= other[0] for one, other in pairwise(sorted(extents))):
        return
    regions = [
        _Region(str(tensor.device), *extents[index], index < count, tensor, what)
        for index, (tensor, what) in enumerate(named)
        if tensor.numel() and not is_zerotensor(tensor)
    ]
    clusters: list[list[_Region]] = []
    reach = ("", 0)
    for region in sorted(regions, key=lambda region: region[:2]):
        if region[:2] >= reach:
            clusters.append([])
        clusters[-1].append(region)
        reach = max(reach, (region.device, region.end))
    for cluster in clusters:
        if len(cluster) > 1 and (pair := _colliding(cluster)):
            raise ValueError(f"{pair[0].what} and {pair[1].what} share memory{advice}")


def _colliding(cluster: list[_Region]) -> tuple[_Region, _Region] | None:
    """Marks the cells that each written tensor takes, so the time is linear in their sizes."""
    written = [region for region in cluster if region.is_written]
    if not written:
        return None
    for one, other in pairwise(cluster):
        if (one.is_written or other.is_written) and other.start < one.end and is_dense(one.tensor):
            return one, other
    origin, end = cluster[0].start, max(region.end for region in cluster)
    unit = math.gcd(*(math.gcd(r.start - origin, r.tensor.element_size()) for r in cluster))
    taken = torch.zeros((end - origin) // unit, dtype=torch.bool, device="cpu")

    def cells(region: _Region) -> Tensor:
        tensor, scale = region.tensor, region.tensor.element_size() // unit
        strides = [stride * scale for stride in tensor.stride()]
        offset = (region.start - origin) // unit
        return taken.as_strided([*tensor.shape, scale], [*strides, 1], offset)

    for region in sorted(cluster, key=lambda region: not region.is_written):
        if cells(region).any():
            taken.zero_()
            cells(region).fill_(True)
            return next(r for r in written if r is not region and cells(r).any()), region
        if region.is_written:
            cells(region).fill_(True)
    return None


def extent(tensor: Tensor) -> tuple[int, int]:
    """The address of the first byte, and the one after the last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    return start, start + _span(tensor) * tensor.element_size()


def any_freed(tensors: Sequence[Tensor]) -> bool:
    # A freed tensor's address is its offset, so it is tiny.
    if min(map(Tensor.data_ptr, tensors), default=0) > _HIGH_ADDRESS:
        return False
    return any(
        t.numel() and not (is_zerotensor(t) or t.untyped_storage().nbytes()) for t in tensors
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of dimensions."""
    return tensor.is_contiguous() or (
        _span(tensor) == tensor.numel() and not overlaps_itself(tensor)
    )


def holds_values(tensor: Tensor) -> bool:
    """False if torch negates, conjugates or makes up the values as it reads them."""
    return not (tensor.is_neg() or tensor.is_conj() or is_zerotensor(tensor))


def same_layout(tensor: Tensor, model: Tensor) -> bool:
    """Whether raw memory holds this tensor's values in the order of the dense `model`."""
    ours, theirs = tensor.stride(), model.stride()
    return holds_values(tensor) and (
        ours == theirs
        or all(a == b or size == 1 for a, b, size in zip(ours, theirs, model.shape, strict=True))
    )


def in_layout_of(model: Tensor, tensor: Tensor) -> Tensor:
    """The tensor itself if it has the layout of the dense `model`, or else a copy that has."""
    if same_layout(tensor, model):
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    return sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)


def _span(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum(stride * (size - 1) for stride, size in _steps(tensor))
