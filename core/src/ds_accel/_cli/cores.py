"""Sharing out the allowed cores among ranks."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

Core = list[int]  # the hardware threads of one physical core


def read_nodes(
    allowed: Iterable[int], system: Path = Path("/sys/devices/system/cpu")
) -> list[list[Core]]:
    """The allowed CPUs, by NUMA node and then by physical core."""
    nodes: dict[str, dict[str, Core]] = {}
    for cpu in sorted(allowed):
        folder = system / f"cpu{cpu}"
        node = next((link.name for link in folder.glob("node[0-9]*")), "")
        try:
            siblings = (folder / "topology/thread_siblings_list").read_text()
        except OSError:
            siblings = str(cpu)
        nodes.setdefault(node, {}).setdefault(siblings, []).append(cpu)
    return [list(cores.values()) for cores in nodes.values()]


def share_out(nodes: list[list[Core]], ranks: int) -> list[list[Core]] | None:
    """Disjoint shares, or None if there are more ranks than CPUs.

    A rank gets whole nodes, or a part of just one, and whole physical cores while they last.
    """
    if ranks > sum(map(len, nodes)):
        nodes = [[[cpu] for core in node for cpu in core] for node in nodes]
        if ranks > sum(map(len, nodes)):
            return None
    if ranks < len(nodes):
        return [[core for i in part for core in nodes[i]] for part in _split(len(nodes), ranks)]
    counts = [1] * len(nodes)
    for _ in range(ranks - len(nodes)):
        roomiest = max(range(len(nodes)), key=lambda i: len(nodes[i]) / (counts[i] + 1))
        counts[roomiest] += 1
    return [
        [node[i] for i in part]
        for node, count in zip(nodes, counts, strict=True)
        for part in _split(len(node), count)
    ]


def _split(length: int, parts: int) -> list[range]:
    return [range(length * i // parts, length * (i + 1) // parts) for i in range(parts)]
