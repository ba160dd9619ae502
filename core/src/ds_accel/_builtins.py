"""The ops that come in the core's wheel. They are offered as any plugin's are."""

from __future__ import annotations

from ds_accel import OpOffer, hookimpl

_HOMES = {
    "adam": "optim._adam.contract",
    "bare_adam": "optim._adam.bare",
    **dict.fromkeys(("packbits", "unpackbits"), "ops._bits"),
    **dict.fromkeys(("compress_signs", "average_signs"), "ops._signs"),
}


@hookimpl
def ds_contracts() -> list[OpOffer]:
    return [OpOffer(name=op, load=f"ds_accel.{home}:{op.upper()}") for op, home in _HOMES.items()]
