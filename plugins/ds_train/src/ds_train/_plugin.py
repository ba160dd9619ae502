"""The entry module: what this plugin offers."""

from ds_accel import Command, OpOffer, hookimpl


@hookimpl
def ds_contracts() -> list[OpOffer]:
    return [OpOffer(name="lean_adamw", load="ds_train._lean.contract:LEAN_ADAMW")]


@hookimpl
def ds_commands() -> list[Command]:
    samples = {"finetune": "ds_train._cli.samples:jobs"}
    return [
        Command(
            name=name, help=summary, load=f"ds_train._cli.{name}:main", samples=samples.get(name)
        )
        for name, summary in {
            "train": "train a small model, and report the kernel, speed and where the time went",
            "finetune": "fine-tune a pretrained language model on text or chats, and export it",
            "evaluate": "print a language model's loss and token accuracy on text or chats",
            "export": "turn a checkpoint into safetensors, or merge an adapter into its base",
            "quantize": "quantize a language model with calibration, and save it",
            "upgrade": "rewrite a model or an optimizer that an earlier release pickled",
        }.items()
    ]
