"""What users install: sdists, wheels and git URLs, run outside the checkout."""

import json
import platform
import shutil
import sys
import sysconfig
import zipfile
from importlib.metadata import PathDistribution, distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import ds_accel
from ds_cpu._library import best_variant
from support.pretrained import save_tiny_model
from support.processes import ROOT, run

PACKAGES = [ROOT / "core", *sorted((ROOT / "plugins").iterdir())]
TRAIN = ["train", "--steps", "40", "--width", "32", "--layers", "1", "--json"]


class Environment:
    """A new virtual environment that borrows the third-party packages, but none of ours."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv/bin"
        run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"])
        (site,) = folder.glob("venv/lib/*/site-packages")
        theirs = {
            file.parts[0]
            for found in distributions(path=[sysconfig.get_path("purelib")])
            if not found.name.startswith("ds-accel")
            for file in found.files or ()
        }
        for name in theirs - {"..", "__pycache__"}:
            (site / name).symlink_to(Path(sysconfig.get_path("purelib"), name))

    def install(self, *what):
        pip = [self.bin / "python", "-m", "pip"]
        run([*pip, "install", "--no-index", "--no-build-isolation", *what], cwd=self.folder)

    def run(self, program, *arguments):
        # With only its own programs on PATH, nothing could compile at first use.
        command = [self.bin / program, *arguments]
        return run(command, cwd=self.folder, PATH=str(self.bin), DS_ACCEL_DEVICE="cpu")


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, ROOT / "tools/build_wheels.py", "--out", folder]
    assert "auditwheel confirms" in run([*build, "--machines", platform.machine()]).stdout
    return folder


def test_wheels_are_typed_licensed_and_serve_every_python(dist):
    wheels = list(dist.glob("*.whl"))
    assert len(wheels) == len(list(dist.glob("*.tar.gz"))) == len(PACKAGES)
    for wheel in wheels:
        names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
        assert {"py.typed", "LICENSE"} <= names
        native = wheel.name.startswith("ds_accel_cpu-")
        assert ("libds_cpu.so" in names) == native
        starts_with_python = "ds_deepspeed.pth" in zipfile.ZipFile(wheel).namelist()
        assert starts_with_python == wheel.name.startswith("ds_accel_deepspeed-")
        assert ("-py3-none-manylinux_2_28_" if native else "-py3-none-any") in wheel.name


def test_the_metadata_is_ready_to_publish(dist):
    for wheel in dist.glob("*.whl"):
        root = zipfile.Path(wheel)
        found = PathDistribution(next(p for p in root.iterdir() if p.name.endswith(".dist-info")))
        assert found.metadata["Summary"] and found.metadata.get_all("Classifier")
        assert f"# {found.name}\n" in found.metadata["Description"]
        assert found.version == ds_accel.__version__
        ranges = {each.name: each.specifier for each in map(Requirement, found.requires)}
        if found.name == "ds-accel":
            assert all(v in ranges["torch"] for v in ("2.11.0a0+git1", "2.11.0.dev1", "2.16.0"))
        else:
            assert found.version in ranges["ds-accel"] and "0.1.0" not in ranges["ds-accel"]


def test_the_core_alone_then_the_main_job_from_wheels(dist, tmp_path):
    environment = Environment(tmp_path)
    environment.install(*dist.glob("ds_accel-*.whl"))
    assert "No plugins" in environment.run("ds-accel", "plugins").stdout

    environment.install(*dist.glob("ds_accel_train-*.whl"))
    plain = environment.run("ds-accel", *TRAIN)
    assert json.loads(plain.stdout)["kernel"] == "reference"
    assert plain.stderr.count("slow reference") == 1

    environment.install(*dist.glob("*.whl"))
    tuned = json.loads(environment.run("ds-accel", *TRAIN).stdout)
    assert tuned["kernel"] == f"cpu-{best_variant()}"
    losses = tuned["held_out_loss"]
    assert losses["40"] < losses["0"] - 1
    assert losses == pytest.approx(json.loads(plain.stdout)["held_out_loss"], abs=1e-3)


def test_one_command_installs_the_product_and_it_needs_no_compiler_afterwards(tmp_path):
    environment, base = Environment(tmp_path), save_tiny_model(tmp_path / "base")
    environment.install(ROOT)
    plugins = json.loads(environment.run("ds-accel", "plugins", "--json").stdout)["plugins"]
    assert {plugin["name"] for plugin in plugins} == {"cpu", "models", "train", "infer"}
    (tmp_path / "data.jsonl").write_text('{"text": "abcdefgh"}\n' * 10)
    job = ["--model", base, "--data", "data.jsonl", "--out", "tuned", "--steps", 40, "--lr", 0.02]
    report = json.loads(environment.run("ds-accel", "finetune", *job, "--json").stdout)
    assert report["fused"] == f"with cpu-{best_variant()} kernels"
    prompt = ["--model", "tuned", "--quantize", "int8", "--prompt", "abc"]
    assert "defgh" in environment.run("ds-accel", "generate", *prompt).stdout


@pytest.mark.soak
def test_installing_from_a_git_url(tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns("*.so", "*.pyc", ".*"))
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run([*git, *command])
    environment = Environment(tmp_path)
    environment.install(f"ds-accel-suite[cuda,xpu,hpu,deepspeed] @ git+file://{repository}")
    plugins = json.loads(environment.run("ds-accel", "plugins", "--json").stdout)["plugins"]
    assert {plugin["name"] for plugin in plugins} >= {"cuda", "xpu", "hpu", "models"}
    report = json.loads(environment.run("ds-accel", "ops", "--json").stdout)
    assert report["ops"][0]["selected"] == f"cpu-{best_variant()}"


def test_without_a_compiler_the_build_fails_with_one_sentence(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    done = run(command, check=False, cwd=ROOT / "plugins/ds_cpu", PATH=str(tmp_path), CC="")
    assert done.returncode != 0
    assert done.stderr == (
        "ds-accel-cpu needs a C compiler and none is on PATH: install gcc or set CC.\n"
    )


def test_each_vendor_plugin_installs_with_the_core_alone_and_says_why_it_is_absent(dist, tmp_path):
    environment = Environment(tmp_path)
    environment.install(*dist.glob("ds_accel-*.whl"), *dist.glob("ds_accel_[xh]pu-*.whl"))
    environment.install(*dist.glob("ds_accel_cuda-*.whl"))
    devices = json.loads(environment.run("ds-accel", "devices", "--json").stdout)["devices"]
    assert [device["name"] for device in devices] == ["cuda", "hpu", "xpu", "cpu"]
    assert all(device["reason"] for device in devices)
    names = zipfile.ZipFile(next(dist.glob("ds_accel_xpu-*.whl"))).namelist()
    assert {"ds_xpu/sycl/common.h", "ds_xpu/sycl/attention.cpp"} <= set(names)


def test_the_examples_for_vendors(dist, tmp_path, monkeypatch):
    examples = ROOT / "examples"
    environment = Environment(tmp_path)
    environment.install(*dist.glob("*.whl"), *(path.parent for path in examples.glob("*/*.toml")))
    monkeypatch.setenv("ACME_CARDS", "0")
    for plugin in ("numpy_bits", "soft_cap"):  # test_outside_device.py checks the device
        assert "No problems" in environment.run("ds-accel", "check", "--plugin", plugin).stdout
    assert "gemma-family" in environment.run("ds-accel", "models").stdout
    report = json.loads(environment.run("ds-accel", *TRAIN, "--device", "acme").stdout)
    assert report["device"].startswith("acme")
    assert report["held_out_loss"]["40"] < report["held_out_loss"]["0"] - 1
    rows = json.loads(environment.run("ds-accel", "ops", "--json").stdout)["ops"]
    winners = [row["selected"] for row in rows if (row["op"], row["device"]) == ("packbits", "cpu")]
    assert winners == ["numpy", *[f"cpu-{best_variant()}"] * 2]
    soft_caps = [(row["device"], row["selected"]) for row in rows if row["op"] == "soft_cap"]
    assert soft_caps == [("acme", "reference")] * 3 + [("cpu", "numpy")] * 3
