"""Which part of a model a rank holds: some heads, and a part of each MLP and each expert."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ds_accel import DsAccelError, distributed
from ds_models.formats.panels import PANEL_ROWS


@dataclass(frozen=True)
class Share:
    """With one rank it is the whole."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    def own_heads(self, heads: int, kv_heads: int) -> tuple[slice, slice]:
        """This rank's query heads, and the key heads that they use.

        A rank gets whole groups of query heads, or with more ranks than groups, part of one.
        """
        if heads % kv_heads:
            raise ValueError(f"{heads} heads cannot share num_key_value_heads={kv_heads}")
        per_group = heads // kv_heads
        if self.size <= kv_heads:
            own = self.part(kv_heads)
            return slice(own.start * per_group, own.stop * per_group), own
        teams = [_part(self.size, kv_head, kv_heads) for kv_head in range(kv_heads)]
        kv_head, team = next((i, team) for i, team in enumerate(teams) if self.rank < team.stop)
        own = _part(per_group, self.rank - team.start, team.stop - team.start)
        first = kv_head * per_group
        return slice(first + own.start, first + own.stop), slice(kv_head, kv_head + 1)

    def part(self, count: int) -> slice:
        return _part(count, self.rank, self.size)

    def own_words(self, words: int) -> slice:
        """This rank's rows of the head, in whole panels so that a quantized one splits too."""
        panels = self.part(-(-words // PANEL_ROWS))
        return slice(panels.start * PANEL_ROWS, min(panels.stop * PANEL_ROWS, words))

    def own_count(self, count: int) -> int:
        return len(range(count)[self.part(count)])

    def join(self, partial: Tensor) -> None:
        if self.size > 1:
            distributed.inference_all_reduce(partial, group=self.group)

    def require_same_input(self, embedded: Tensor, *others: Tensor) -> None:
        """Or the ranks would add up parts of different results. `others` hold integers."""
        if self.size == 1:
            return
        samples = [embedded[..., :8].float().nan_to_num().mul(4096).long(), *others]
        flat = [sample.flatten() for sample in samples]
        sums = [(s * torch.arange(1, len(s) + 1, device=s.device)).sum() for s in flat]
        shapes = [*embedded.shape, *map(len, flat)]
        mine = torch.cat([torch.stack(sums), sums[0].new_tensor(shapes)])
        lowest, highest = distributed.extremes(mine, self.group)
        if lowest != highest:
            raise DsAccelError(
                "the ranks were given different inputs; all must make the same calls"
            )


def _part(count: int, index: int, parts: int) -> slice:
    return slice(count * index // parts, count * (index + 1) // parts)
