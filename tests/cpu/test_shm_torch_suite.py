"""The distributed tests that ship in torch's wheel, on ds_shm."""

import json
import sys

import pytest

from support.processes import ROOT, run

# docs/collectives.md lists these.
DIFFERENCES = {
    "test_get_backend",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_subgroup",
}


def outcomes(backend, folder, names=()):
    folder.mkdir()
    suite = ROOT / "tests/fixtures/torch_distributed_suite.py"
    run([sys.executable, suite, backend, folder, *names], timeout=1500)
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_what_passes_on_gloo_passes(tmp_path):
    ours = outcomes("ds_shm", tmp_path / "ours")
    failed = {name: outcome for name, outcome in ours.items() if outcome.startswith("failed")}
    # Some need a GPU, torchvision or more ranks, and do not say so.
    on_gloo = outcomes("gloo", tmp_path / "gloo", failed)
    differences = {name: failed[name] for name in failed if on_gloo[name] == "passed"}
    assert differences.keys() == DIFFERENCES, differences
    assert list(ours.values()).count("passed") > 90
