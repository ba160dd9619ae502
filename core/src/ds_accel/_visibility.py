"""Narrowing the list of devices that a child process may see."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence


def narrow(env: MutableMapping[str, str], variables: list[str], ids: Sequence[int | str]) -> None:
    if isinstance(ids, str | bytes):
        raise TypeError(f"ids must be a list, such as [0, 2], not the text {ids!r}")
    # Work out every value first, so that an error leaves env as it was.
    env.update({name: _select(name, env.get(name), ids) for name in variables})


def _select(variable: str, inherited: str | None, ids: Sequence[int | str]) -> str:
    allowed = None
    if inherited is not None:
        allowed = [entry.strip() for entry in inherited.split(",") if entry.strip()]
        if "-1" in allowed:  # drivers read no further: "-1" is how schedulers hide every device
            allowed = allowed[: allowed.index("-1")]
    chosen = [_resolve(variable, allowed, wanted) for wanted in ids]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"ids {list(ids)} select a device twice")
    return ",".join(chosen)


def _resolve(variable: str, allowed: list[str] | None, wanted: object) -> str:
    if isinstance(wanted, str):
        if wanted.split() != [wanted] or "," in wanted:
            raise ValueError(f"{wanted!r} is not one device id")
        if allowed is not None and wanted not in allowed:
            raise ValueError(f"device {wanted!r} is not in {variable}={','.join(allowed)}")
        return wanted
    if isinstance(wanted, bool) or not isinstance(wanted, int):
        raise TypeError(f"a device is a position (int) or an id (str), not {wanted!r}")
    if wanted < 0:
        raise ValueError(f"device {wanted} is out of range: positions start at 0")
    if allowed is None:
        return str(wanted)
    if wanted >= len(allowed):
        raise ValueError(
            f"device {wanted} is out of range: {variable}={','.join(allowed)} lists {len(allowed)}"
        )
    return allowed[wanted]
