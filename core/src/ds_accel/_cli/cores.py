"""Sharing out the allowed cores among ranks."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

Core = list[int]  # the hardware threads of one physical core


def read_nodes(
    allowed: Iterable[int], system: Path = Path("/sys/devices/system/cpu")
) -> list[list[Core]]:
    """The allowed CPUs, by NUMA node and then by physical core.

    Fast and slow cores take turns, so that any run of a node's cores has the same mix.
    """
    nodes: dict[str, dict[object, dict[str, Core]]] = {}
    efficient = _numbers(_read(system.parents[1] / "cpu_atom/cpus"))  # as Intel lists them
    for cpu in sorted(allowed):
        folder = system / f"cpu{cpu}"
        node = next((link.name for link in folder.glob("node[0-9]*")), "")
        kind = cpu in efficient if efficient else _read(folder / "cpu_capacity")
        siblings = _read(folder / "topology/thread_siblings_list") or str(cpu)
        nodes.setdefault(node, {}).setdefault(kind, {}).setdefault(siblings, []).append(cpu)
    return [_in_turns([[*cores.values()] for cores in kinds.values()]) for kinds in nodes.values()]


def _in_turns(kinds: list[list[Core]]) -> list[Core]:
    places = [((n + 0.5) / len(cores), core) for cores in kinds for n, core in enumerate(cores)]
    return [core for _, core in sorted(places)]


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def _numbers(listed: str) -> set[int]:
    """From a list such as "0-3,8"."""
    spans = (span.split("-") for span in listed.split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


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
