"""`ds-accel models`, which imports no torch."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence

from ds_accel.commands import table
from ds_models import Family, families
from ds_models.formats import FORMATS


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("ds-accel models", None, "List the fused families of models.")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    as_json = parser.parse_args(argv).json
    rows = [
        {
            "family": [name],
            "wrappers": list(family.wrappers),
            "training": _fused_parts(family),
            "serving": ["fp32", "bf16", "fp16", *FORMATS],
            "package": [package],
        }
        for name, (family, package) in families.installed().items()
    ]
    if as_json:
        listed = [row | {"family": row["family"][0], "package": row["package"][0]} for row in rows]
        print(json.dumps({"families": listed}, indent=2))
    else:
        print(table([{k: " ".join(v) or "-" for k, v in row.items()} for row in rows], [*rows[0]]))
        print("Any other causal language model runs unquantized, on transformers' own code.")
    return 0


def _fused_parts(family: Family) -> list[str]:
    parts = {
        "loss": True,
        "attention": family.positions != "alibi",
        "norms": family.norm == "rms",
        "mlp": family.gated,
        "experts": family.experts is not None,
        "recurrence": family.recurrent is not None,
    }
    return [part for part, is_fused in parts.items() if is_fused]
