"""The entry module: what this plugin offers."""

from ds_accel import Command, hookimpl


@hookimpl
def ds_commands() -> list[Command]:
    summary = "continue a prompt with BLOOM or GPT-2, and report the speed"
    return [Command(name="generate", help=summary, load="ds_infer._cli.options:main")]
