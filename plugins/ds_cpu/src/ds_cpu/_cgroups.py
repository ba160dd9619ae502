"""The limits that control groups (v1 and v2) put on this process."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROC = Path("/proc/self")


class MemoryLimit(NamedTuple):
    total: int
    available: int


def cpu_quota(proc: Path = _PROC) -> float | None:
    """The tightest quota, in cores."""
    quotas = []
    for folder in _folders("cpu", proc):
        words = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limits(proc: Path = _PROC) -> list[MemoryLimit]:
    """One entry for each enclosing group that has a limit."""
    limits = []
    for folder in _folders("memory", proc):
        total = _number(folder, "memory.max", "memory.limit_in_bytes")
        if total is not None:
            used = _number(folder, "memory.current", "memory.usage_in_bytes") or 0
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # Usage includes cached files, which the kernel gives back on demand.
            cache = int(stat.get("total_inactive_file", stat.get("inactive_file", 0)))
            limits.append(MemoryLimit(total, max(0, min(total, total - used + cache))))
    return limits


def _folders(controller: str, proc: Path) -> Iterator[Path]:
    """This process's group and its visible ancestors, since a limit at any level binds."""
    groups = {}
    for line in _text(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(proc / "mountinfo").splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        kind, options = filesystem[0], filesystem[-1].split(",")
        if kind not in groups or (kind == "cgroup" and controller not in options):
            continue
        root, mount_point = map(_unescape, mount[3:5])
        inside = groups[kind].is_relative_to(root) and ".." not in groups[kind].parts
        below = groups[kind].relative_to(root) if inside else PurePosixPath()
        yield from (Path(mount_point, level) for level in (below, *below.parents))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _number(folder: Path, *names: str) -> int | None:
    words = [word for name in names for word in _words(folder / name)]
    return int(words[0]) if words and words[0].isdigit() else None


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
