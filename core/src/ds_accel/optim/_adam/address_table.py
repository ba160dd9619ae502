"""An Adam batch as tables in device memory, for kernels that take all its tensors in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

_ADAM_COLUMNS = ("params", "masters", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "steps")


class AddressTable:
    """`rows` is int64, with a column for each parameter. Uploads never synchronize.

    Its rows are the addresses of the parameter, master, exp_avg, exp_avg_sq, max_exp_avg_sq and
    step (0 where absent); the element count; and for each of `block_sizes`, the number of the
    parameter's first block. `blocks` has the total number of blocks of each size. For another
    rule's batch, `columns` gives the lists of tensors whose addresses replace the first six rows.
    """

    def __init__(
        self, batch: Any, block_sizes: Sequence[int], columns: Sequence[Sequence[Any]] = ()
    ) -> None:
        self.device, self.count = batch.params[0].device, len(batch.params)
        columns = columns or [getattr(batch, name) for name in _ADAM_COLUMNS]
        rows = [
            [0 if tensor is None else tensor.data_ptr() for tensor in column] or [0] * self.count
            for column in columns
        ]
        sizes = [param.numel() for param in batch.params]
        firsts = [list(accumulate((-(-n // b) for n in sizes), initial=0)) for b in block_sizes]
        self.blocks = [row.pop() for row in firsts]
        self._staged_rows, self.rows = self._upload([*rows, sizes, *firsts])
        self._grad_addresses: list[int] = []

    def grads(self, batch: Any) -> Tensor:
        """The gradients' addresses, which are uploaded again only if they have moved."""
        addresses = list(map(Tensor.data_ptr, batch.grads))
        if addresses != self._grad_addresses:
            self._staged_grads, self._grads = self._upload(addresses)
            self._grad_addresses = addresses
        return self._grads

    def memory(self) -> list[Tensor]:
        """What launches so far have read, for a recorded graph to keep alive."""
        return [self._staged_rows, self.rows, self._staged_grads, self._grads]

    def _upload(self, values: list[int] | list[list[int]]) -> tuple[Tensor, Tensor]:
        # Some devices' addresses have the top bit set.
        staged = torch.tensor(values, dtype=torch.uint64, device="cpu").view(torch.int64)
        if self.device.type != "cpu":
            staged = staged.pin_memory()
        return staged, staged.to(self.device, non_blocking=True)
