"""The entry module: what this plugin offers."""

from ds_accel import Command, OpOffer, hookimpl

_OPS = {  # by the module that declares them, under their names in capitals
    "_lean.contract": ["lean_adamw"],
    "_ops.rowwise": [
        *("rms_norm_forward", "rms_norm_backward", "rotate_heads"),
        *("gated_forward", "gated_backward"),
    ],
    "_ops.cross_entropy": ["cross_entropy_forward", "cross_entropy_backward"],
    "_ops.attention": ["attention_forward", "attention_backward"],
}


@hookimpl
def ds_contracts() -> list[OpOffer]:
    return [
        OpOffer(name=name, load=f"ds_train.{module}:{name.upper()}")
        for module, names in _OPS.items()
        for name in names
    ]


@hookimpl
def ds_commands() -> list[Command]:
    return [
        Command(name=name, help=summary, load=f"ds_train._cli.{name}:main")
        for name, summary in {
            "train": "train a small model, and report the kernel, speed and where the time went",
            "finetune": "fine-tune a pretrained language model on text or chats, and export it",
            "export": "turn a checkpoint into safetensors that transformers or peft open",
        }.items()
    ]
