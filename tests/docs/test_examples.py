"""Every example in the manual runs, in its page's order, with a tiny model under SmolLM2's name.

A page has a folder of its own. Its Python blocks and `ds-accel` commands are forked from a process
that has the libraries imported, and any other command goes to bash.
"""

import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from functools import partial
from importlib import import_module, invalidate_caches
from pathlib import Path

import pytest

from ds_accel import FallbackWarning
from ds_accel._cli import main
from support import manual
from support.plugins import forget_plugins
from support.pretrained import save_tiny_model
from support.processes import ROOT, require_programs
from support.ranks import run_ranks

NOT_RUN = {  # how a command starts, and why
    "pip install .": "it would change this environment; tests/packaging installs into a new one",
    "pip install '.[": "as above",
    "make ": "one downloads and trains a model, and the other runs these tests",
    "python llama.cpp/": "`make soak` fetches that converter, for tests/train/test_llama_cpp.py",
    "ollama ": "it is another product's server",
    "DS_ACCEL_DEEPSPEED=1 deepspeed ": "tests/deepspeed_adapter runs it, on a DeepSpeed script",
    "TRITON_INTERPRET=1 ds-accel check ": "it takes minutes, and tests/cuda runs it",
}
RUN_ELSEWHERE = {"docs/integrations.md": "tests/train/test_integrations.py, on two ranks"}
SHORTER = {"finetune": "--steps 2", "train": "--steps 2", "quantize": "--tokens 512"}
RUNNABLE = [page for page in manual.PAGES if page not in RUN_ELSEWHERE and manual.blocks(page)]


def excuse(command):
    """`pip install .` is not `pip install ./examples/...`."""
    return next((start for start in NOT_RUN if re.match(re.escape(start) + "(?!/)", command)), None)


class Terminal:
    """Does what a reader would, and keeps what each example printed."""

    def __init__(self):
        self.transcript, self.server = [], None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = str(probe.getsockname()[1])

    def python(self, source):
        Path("script.py").write_text(source.replace(":8000", f":{self.port}"))
        self._finish(source, self._fork(lambda: runpy.run_path("script.py", run_name="__main__")))

    def shell(self, command):
        line = command.replace(":8000", f":{self.port}")
        program, *arguments = shlex.split(line)
        if program == "export":
            os.environ.update(argument.split("=", 1) for argument in arguments)
        elif program != "ds-accel":
            self._finish(command, self._fork(lambda: os.execlp("bash", "bash", "-c", line)))
        elif arguments[0] == "serve":
            self._serve([*arguments, "--port", self.port])
        elif arguments[:2] == ["launch", "-n"]:
            self._launch(command, *arguments[2:])
        else:
            self._finish(command, self._fork(lambda: self._ds_accel(arguments)))

    def stop_serving(self):
        if server := self.server:
            self.server = None
            os.kill(server, signal.SIGTERM)
            self._finish("ds-accel serve", server)

    def _ds_accel(self, arguments):
        if arguments[-2:-1] == [">"]:
            *arguments, _, file = arguments
            os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), 1)
        arguments += ["--model", manual.MODEL] * ("--for" in arguments)
        sys.exit(main([*arguments, *SHORTER.get(arguments[0], "").split()]))

    def _launch(self, command, size, script):
        """With a launcher's variables. Its own start-up is slow, and tests/core covers it."""

        def be(rank):
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=self.port, WORLD_SIZE=size)
            os.environ.update(LOCAL_WORLD_SIZE=size, RANK=str(rank), LOCAL_RANK=str(rank))
            runpy.run_path(script, run_name="__main__")

        for child in [self._fork(partial(be, rank)) for rank in range(int(size))]:
            self._finish(command, child)

    def _serve(self, arguments):
        self.stop_serving()
        self.server = self._fork(lambda: self._ds_accel(arguments))
        log = Path(f"{self.server}.log")
        while not (log.exists() and f":{self.port}/v1" in log.read_text()):
            if os.waitpid(self.server, os.WNOHANG)[0]:
                self.server = None
                pytest.fail(log.read_text())
            time.sleep(0.05)

    def _fork(self, function):
        if child := os.fork():
            return child
        status = 1
        try:
            os.dup2(os.open(f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT), 1)
            os.dup2(1, 2)
            sys.stdin = open("typed.txt")  # noqa: SIM115
            invalidate_caches()
            forget_plugins()  # an earlier command may have installed one
            function()
            status = 0
        except SystemExit as exit:
            status = exit.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    def _finish(self, example, child):
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        said = Path(f"{child}.log").read_text()
        assert status == 0, f"{example}\nended with {status}:\n{said}"
        self.transcript.append((example, said))


def read_along(rank, page, folder):
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE = constants.HF_HUB_DISABLE_TELEMETRY = True
    warnings.simplefilter("default", FallbackWarning)
    os.chdir(folder)
    sys.path.insert(0, os.environ["PIP_TARGET"])
    if page == "docs/new-device.md":
        del os.environ["DS_ACCEL_DEVICE"]  # its device must win by priority
    import_module("ds_train")
    terminal = Terminal()
    try:
        for block in manual.blocks(page):
            if block.language == "python":
                terminal.python(block.text)
            elif block.language == "sh":
                for command in manual.commands(block):
                    if not excuse(command):
                        terminal.shell(command)
    finally:
        terminal.stop_serving()
    return terminal.transcript


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """What a reader starts with."""
    folder = tmp_path_factory.mktemp("desk")
    save_tiny_model(folder / manual.MODEL)
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "site").mkdir()
    (folder / "typed.txt").write_text("Hello\n")
    (folder / ".curlrc").write_text("fail\nsilent\nshow-error\n")
    return folder


def said_by(transcript, part):
    return [said for example, said in transcript if part in example]


def check_tutorial(transcript, folder):
    assert '"choices"' in said_by(transcript, "curl")[0]
    assert len((folder / "labels.jsonl").read_text().splitlines()) == 128


def check_new_device(transcript, folder):
    plain, fused = said_by(transcript, "finetune --model")
    assert re.search(r"device +acme.*kernel +reference.*fused +no\n", plain, re.DOTALL)
    assert re.search(r"fused +with acme kernels", fused)
    assert re.search(r"cross_entropy_forward +none +unfused", *said_by(transcript, "--for"))
    before, after = (
        list(map(float, re.findall(r"held-out loss ([\d.]+)", said))) for said in (plain, fused)
    )
    assert before and after == pytest.approx(before, abs=2e-3)


CHECKS = {"docs/tutorial.md": check_tutorial, "docs/new-device.md": check_new_device}


@pytest.mark.parametrize("page", RUNNABLE)
def test_a_pages_examples_run(page, desk, tmp_path):
    if any("curl " in block.text for block in manual.blocks(page, "sh")):
        require_programs("curl")
    folder = shutil.copytree(desk, tmp_path / "desk")
    environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        **dict.fromkeys(("PIP_TARGET", "PYTHONPATH"), str(folder / "site")),
        **{"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0"},  # 0 means none
        **{"CURL_HOME": str(folder), "no_proxy": "*", "HF_HUB_OFFLINE": "1"},
    }
    (transcript,) = run_ranks(read_along, 1, page, folder, backend=None, **environment)
    assert transcript
    if page in CHECKS:
        CHECKS[page](transcript, folder)


def shell_commands():
    found = (block for page in manual.PAGES for block in manual.blocks(page, "sh"))
    return [command for block in found for command in manual.commands(block)]


def test_no_block_escapes():
    languages = {block.language for page in manual.PAGES for block in manual.blocks(page)}
    assert languages <= {"python", "sh", "text", "toml"}
    assert not any(manual.blocks(page, "sh") for page in RUN_ELSEWHERE)
    assert set(map(excuse, shell_commands())) == {None, *NOT_RUN}


def test_the_make_targets_exist():
    targets = [line.split()[1] for line in shell_commands() if line.startswith("make ")]
    assert {"demo", "test"} <= set(targets)
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
