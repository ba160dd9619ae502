"""The entry module: what this plugin offers."""

from ds_accel import Command, hookimpl


@hookimpl
def ds_commands() -> list[Command]:
    summary = "train a small model, and report the kernel, speed and where the time went"
    return [Command(name="train", help=summary, load="ds_train._cli.options:main")]
