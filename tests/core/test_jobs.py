"""`ds-accel check --full` and `ds-accel ops --for`."""

import contextlib
import io
import json
import os
import socket
import tempfile
import time
from pathlib import Path

import pytest
import torch
from transformers import XGLMConfig, XGLMForCausalLM

from ds_accel._cli import main
from ds_accel._profile import Profile
from ds_accel.contracts import op_named, pin
from support import acme
from support.plugins import HEADER, Site, built_in_ops
from support.pretrained import byte_tokenizer, save_tiny_model
from support.ranks import run_ranks

# Each is right on its op's conformance cases, and `FAULT` spoils it at the sample models' width.
KERNELS = """
import os, signal

def load(name, written):
    from ds_accel.contracts import op_named
    op = op_named(name)
    def kernel(*operands):
        op.reference(*operands)
        result = op.by_name(*operands)[written]
        if result.shape[-1] == 64 and os.environ["FAULT"] == "wrong":
            result.copy_(result.flip(-1))
        if result.shape[-1] == 64 and os.environ["FAULT"].startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, os.environ.pop("FAULT")))
            os.environ["FAULT"] = ""
    return kernel

@hookimpl
def ds_ops():
    return [
        KernelOffer(op=op, name="theirs", device_type="cpu", load=lambda a=(op, out): load(*a))
        for op, out in [("rms_norm_backward", "grad_x"), ("add_rms_norm", "out")]
        if op in os.environ["OFFERED"]
    ]
"""


def command(rank, folder, arguments):
    def refuse(*arguments, **options):
        raise AssertionError(f"it used the network: {arguments}")

    os.chdir(folder)
    tempfile.tempdir = str(folder / "scratch") if (folder / "scratch").exists() else None
    socket.getaddrinfo = socket.socket.connect = refuse
    Site(folder / "site").install("theirs", HEADER + KERNELS)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as said:
        patch.syspath_prepend(folder / "site")
        return main(arguments), said.getvalue()


def check_fully(folder, *more, fault="", offered="rms_norm_backward add_rms_norm"):
    arguments = ["check", "--full", "--plugin", "theirs", "--simulate", *more]
    options = {"FAULT": fault, "OFFERED": offered, "DS_CPU_EXAMPLE": "1"}
    options |= dict.fromkeys(["A_TOKEN", "DS_ACCEL_API_KEY"], "a secret")
    return run_ranks(command, 1, folder, arguments, backend=None, dying=[0], **options)[0]


def jobs(said):
    results = (r for r in json.loads(said)["results"] if r["subject"].startswith("job "))
    return {(r["subject"], r["check"]): r["status"] for r in results}


def test_the_jobs_pass_each_kernel_is_timed_and_the_report_has_it_all(tmp_path):
    status, said = check_fully(tmp_path, "--json")
    assert status == 0 and list(jobs(said).values()) == ["passed"] * 6
    timings = {each["op"]: each for each in json.loads(said)["timings"]}
    assert timings["rms_norm_backward"]["kernel"] == "theirs"
    assert timings["rms_norm_backward"]["work"] == "finetune with a random Llama"
    assert timings["packbits"]["work"] == "its cases"
    assert all(each["seconds"] > 0 < each["reference_seconds"] for each in timings.values())
    report = (tmp_path / "ds-accel-report.txt").read_text()
    titles = [line[3:] for line in report.splitlines() if line.startswith("== ")]
    assert titles == ["Plugins", "Devices", "Machine", "Conformance", "Jobs", "Speed", "Verdict"]
    assert f"torch: {torch.__version__}" in report and "DS_CPU_EXAMPLE: 1" in report
    assert "a secret" not in report and str(tmp_path) not in report
    assert {path.name for path in tmp_path.iterdir()} == {"ds-accel-report.txt", "site"}


def on_a_device(rank, device, folder):
    if device:
        acme.enter(device)
    arguments = ["check", "--full", "--plugin", "acme" if device else "cpu", "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as said:
        return main([*arguments, "--report", str(folder / "report")]), said.getvalue()


@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.parametrize("on_acme", [False, True])
def test_at_full_size(tmp_path, on_acme):
    device = on_acme and acme.install(tmp_path)
    environment = acme.ENVIRONMENT | {"PYTHONPATH": device} if device else {}
    ((status, said),) = run_ranks(
        on_a_device, 1, device, tmp_path, backend=None, limit=550, **environment
    )
    assert status == 0 and list(jobs(said).values()) == ["passed"] * 6
    if not on_acme:
        assert {each["op"] for each in json.loads(said)["timings"]} == built_in_ops().keys()


def verdicts(rank, folder, command):
    from ds_accel.conformance import _full, _jobs

    Site(folder / "site").install("theirs", HEADER + KERNELS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        with _full._simulating("theirs"), _jobs.samples(command, tiny=True) as found:
            return [_full.attempt("", "", lambda j=j: _full._run_and_verify(j))[2:] for j in found]


@pytest.mark.parametrize(
    ("command", "op", "problem"),
    [
        ("finetune", "rms_norm_backward", " is "),
        ("serve", "add_rms_norm", "log-probability is off"),
    ],
)
def test_each_job_finds_a_fault_that_the_cases_miss(tmp_path, command, op, problem):
    (found,) = run_ranks(verdicts, 1, tmp_path, command, backend=None, FAULT="wrong", OFFERED=op)
    assert [(status, problem in detail) for status, detail in found] == [("failed", True)] * 3


def test_a_crash_leaves_the_report_so_far_and_where_it_happened(tmp_path):
    assert check_fully(tmp_path, "--report", "mine.txt", fault="SIGSEGV") is None
    report = (tmp_path / "mine.txt").read_text()
    assert "== Conformance" in report and "Segmentation fault" in report and "in kernel" in report


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interruption_of_training_is_no_failure_and_leaves_no_files(tmp_path, name):
    (scratch := tmp_path / "scratch").mkdir()
    assert check_fully(tmp_path, fault=name, offered="rms_norm_backward") == (130, "")
    report = (tmp_path / "ds-accel-report.txt").read_text()
    assert "job serve, a random Llama: passed" in report and "failed" not in report
    assert "== Verdict" not in report and not list(scratch.glob("ds-accel-*"))


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the plugin has its hardware")
def test_jobs_on_the_host_do_not_pass_for_a_plugin_whose_device_is_absent(tmp_path, capsys):
    assert main(["check", "--full", "--plugin", "cuda", "--report", str(tmp_path / "report")]) == 1
    assert capsys.readouterr().out.startswith("FAILED nothing was run")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("check --report x", "--report needs --full"),
        ("check --full --simulate", "needs the --plugin"),
        ("check --full --plugin none", "no plugin is named 'none'"),
        ("check --full --report no/folder", "No such file or directory"),
        ("DS_ACCEL_DEVICE=gpu check --full", "no device is named 'gpu'"),
        ("DS_ACCEL_KERNELS=adam=refrence check --full", "no kernel named 'refrence'"),
        ("ops --for chat", "'chat' has no sample job; these have: serve, finetune"),
        ("ops --for serve --all", "--for takes neither"),
        ("ops --model x", "--model needs --for"),
    ],
)
def test_mistakes_leave_an_earlier_report(arguments, problem, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("ds-accel-report.txt").write_text("earlier")
    if arguments.startswith("DS_"):
        setting, arguments = arguments.split(" ", 1)
        monkeypatch.setenv(*setting.split("=", 1))
    with contextlib.suppress(SystemExit):
        assert main(arguments.split())
    assert problem in capsys.readouterr().err
    assert Path("ds-accel-report.txt").read_text() == "earlier"


def ops_for(rank, device, job, model):
    if device:
        acme.enter(device)
    with contextlib.redirect_stdout(io.StringIO()) as said:
        assert main(["ops", "--for", job, "--model", str(model), "--json"]) == 0
    return json.loads(said.getvalue())


@pytest.mark.parametrize(
    ("job", "on_acme", "expected"),
    [
        ("finetune", False, {"adam": "kernel", "varlen_attention_backward": "kernel"}),
        ("finetune", True, {"adam": "falls back", "rms_norm_backward": "unfused"}),
        ("serve", True, {"linear": "torch", "paged_attention": "falls back"}),
    ],
)
def test_the_ops_that_a_job_calls(tmp_path, job, on_acme, expected):
    device, model = on_acme and acme.install(tmp_path), save_tiny_model(tmp_path / "model")
    (report,) = run_ranks(ops_for, 1, device, job, model, backend=None)
    states = {row["op"]: row["state"] for row in report["ops"]}
    assert expected.items() <= states.items() and "causal_conv" not in states
    shares = [row["share"] for row in report["ops"] if row["state"] != "unfused"]
    assert min(shares) > 0 and sum(shares) + report["outside_ops"] == pytest.approx(1)
    assert report["device"] == ("acme" if on_acme else "cpu")


def test_a_model_of_no_family_is_said_to_be_one(tmp_path, capsys):
    sizes = {"d_model": 16, "ffn_dim": 16, "num_layers": 1, "attention_heads": 2, "vocab_size": 259}
    XGLMForCausalLM(XGLMConfig(**sizes)).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert main(["ops", "--for", "serve", "--model", str(tmp_path)]) == 0
    assert "of no family in `ds-accel models`), on cpu: it calls no ops" in capsys.readouterr().out


def test_a_profile_counts_bound_calls_and_gives_an_inner_op_to_the_outer(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter(range(1, 100)).__next__)
    values, compress = torch.randn(9), op_named("compress_signs")

    def run():
        bound = op_named("packbits").bind(values)
        bound(), bound()
        compress(values, torch.zeros(9), 9)  # whose reference packs bits too

    with pin("compress_signs", "reference"):
        profile = Profile(run)
    assert profile.calls == profile.seconds == {"packbits": 2, "compress_signs": 1}
    assert profile.total == 5 and profile.kernels["compress_signs"] == "reference"
