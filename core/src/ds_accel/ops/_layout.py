"""Facts about a tensor's memory that decide whether a kernel may use its raw pointer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

address_of: Callable[[Tensor], int] = Tensor.data_ptr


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
    if tensor.numel() and not tensor._is_zerotensor():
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
    reach = 1
    for stride, size in _steps(tensor):
        if stride < reach and tensor.numel():
            raise ValueError(f"{what} has elements that share memory, so it cannot be updated")
        reach += stride * (size - 1)
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{what} was made in inference mode, so it cannot be updated")


def check_disjoint(named: Iterable[tuple[Tensor, str]]) -> None:
    """Raise if two tensors have an element in common. Strided ones may interleave."""
    entries = sorted(
        ((str(t.device), t.data_ptr(), t, what) for t, what in named if t.numel()),
        key=lambda entry: entry[:2],
    )
    reaching: list[tuple[str, int, Tensor, str]] = []
    for device, start, tensor, what in entries:
        reaching = [entry for entry in reaching if entry[0] == device and entry[1] > start]
        for _, _, earlier, name in reaching:
            if _overlap(earlier, tensor):
                raise ValueError(
                    f"{name} and {what} share memory; list each tensor once, "
                    "and tie weights by using one Parameter in both places"
                )
        reaching.append((device, start + _span(tensor) * tensor.element_size(), tensor, what))


def _overlap(first: Tensor, second: Tensor) -> bool:
    """For tensors of which the second starts within the reach of the first."""
    offset, misaligned = divmod(second.data_ptr() - first.data_ptr(), first.element_size())
    if is_dense(first) or misaligned or first.element_size() != second.element_size():
        return True
    taken = torch.zeros(max(_span(first), offset + _span(second)), dtype=torch.bool, device="cpu")
    taken.as_strided(first.shape, first.stride()).fill_(True)
    return bool(taken.as_strided(second.shape, second.stride(), offset).any())


def any_freed(tensors: Sequence[Tensor]) -> bool:
    # Once its storage is freed, a view's address is just its offset, so high ones need no look.
    if min(map(address_of, tensors), default=0) > 2**40:
        return False
    return any(
        tensor.numel() and not tensor._is_zerotensor() and not tensor.untyped_storage().nbytes()
        for tensor in tensors
        if address_of(tensor) <= 2**40
    )


def version_representatives(tensors: Sequence[Tensor]) -> list[int]:
    """Positions whose version counters, between them, are those of all the tensors."""
    tracked = [i for i, tensor in enumerate(tensors) if not tensor.is_inference()]
    if not tracked:
        return []
    before = [tensors[i]._version for i in tracked]
    torch.autograd.graph.increment_version(tensors[tracked[0]])  # to see which move with it
    unmoved = (i for i, was in zip(tracked, before, strict=True) if tensors[i]._version == was)
    return [tracked[0], *unmoved]


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in _steps(tensor):
        if stride != expected:
            return False
        expected *= size
    return True


def contiguous_values(tensor: Tensor) -> Tensor:
    """A tensor whose raw memory holds these values in row-major order, copied only if need be."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.detach().resolve_neg().contiguous()


def lies_like(tensor: Tensor, model: Tensor) -> bool:
    """Whether raw memory holds this tensor's values in the order of the dense `model`."""
    if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        return False
    return tensor.stride() == model.stride() or all(
        ours == theirs or size == 1
        for ours, theirs, size in zip(tensor.stride(), model.stride(), model.shape, strict=True)
    )


@contextlib.contextmanager
def flat_views(tensors: Sequence[Tensor], read_only: Container[int]) -> Iterator[list[Tensor]]:
    """Tensors of one shape as flat memory in one order, for a kernel that works element by element.

    Only those that need it are copied. The ones that may be written are then marked as modified.
    """
    model = tensors[0] if is_dense(tensors[0]) else torch.empty_like(tensors[0], device="meta")
    staged = [
        tensor
        if lies_like(tensor, model)
        else torch.empty_like(model, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
        for tensor in tensors
    ]
    yield [tensor.as_strided((tensor.numel(),), (1,)) for tensor in staged]
    written = [index for index in range(len(tensors)) if index not in read_only]
    for index in written:
        if staged[index] is not tensors[index]:
            tensors[index].copy_(staged[index])
    torch.autograd.graph.increment_version([tensors[index] for index in written])


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test that tensors have the type, dtype, device, shape and strides that these have."""
    # The compiler's C++ guard is five times faster than asking each tensor from Python.
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    count = len(tensors)
    return lambda *others: len(others) == count and bool(guards.check(*others))


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    return sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)


def _span(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum(stride * (size - 1) for stride, size in _steps(tensor))
