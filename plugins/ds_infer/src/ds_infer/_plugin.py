"""The entry module: what this plugin offers."""

from ds_accel import Command, hookimpl


@hookimpl
def ds_commands() -> list[Command]:
    summaries = {
        "generate": "continue a prompt, or each one in a file, with a language model",
        "chat": "talk with a language model in the terminal",
        "serve": "serve a language model over HTTP, in OpenAI's protocol",
    }
    samples = {"serve": "ds_infer._cli.samples:jobs"}
    return [
        Command(
            name=name, help=summary, load=f"ds_infer._cli.options:{name}", samples=samples.get(name)
        )
        for name, summary in summaries.items()
    ]
