"""The entry module: what this plugin offers."""

from ds_accel import Command, OpOffer, hookimpl

# The module of ds_infer._ops that declares each op
_HOMES = {
    **dict.fromkeys(("add_rms_norm", "gated_activation"), "rowwise"),
    **dict.fromkeys(("rotate_and_cache", "grouped_attention"), "attention"),
    **dict.fromkeys(("top_k_routing", "gated_experts"), "experts"),
}
# The formats of each op in ds_infer._ops.quantized
_FORMATS = {
    **dict.fromkeys(("quantize", "linear", "gated_experts"), ("int8", "int4")),
    "embedding": ("int8",),
}


@hookimpl
def ds_contracts() -> list[OpOffer]:
    plain = [
        OpOffer(name=op, load=f"ds_infer._ops.{home}:{op.upper()}") for op, home in _HOMES.items()
    ]
    return plain + [
        OpOffer(name=op, format=format, load=f"ds_infer._ops.quantized:{op}_{format}")
        for op, formats in _FORMATS.items()
        for format in formats
    ]


@hookimpl
def ds_commands() -> list[Command]:
    summary = "continue a prompt with a language model, and report the speed"
    return [Command(name="generate", help=summary, load="ds_infer._cli.options:main")]
