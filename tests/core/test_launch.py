import json
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_accel._cli.cores import read_nodes, share_out
from support.processes import run, run_cli

SCRIPT = """
import json, os, pathlib, sys, torch
from ds_accel import distributed
distributed.init_process_group()
total = torch.ones(1)
distributed.inference_all_reduce(total)
pathlib.Path(sys.argv[1], os.environ["RANK"] + ".json").write_text(json.dumps({
    "cpus": sorted(os.sched_getaffinity(0)), "threads": torch.get_num_threads(),
    "total": total.item(), "backend": torch.distributed.get_backend(), "arguments": sys.argv[2:],
}))
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("launcher", ["ds-accel", "torchrun"])
def test_two_ranks(tmp_path, launcher, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
    start = "ds_accel launch -n" if launcher == "ds-accel" else torchrun
    command = [sys.executable, "-m", *start.split(), 2, tmp_path / "script.py", tmp_path, "-n", "5"]
    run(command, GLOO_SOCKET_IFNAME="lo", DS_ACCEL_DEVICE="cpu")
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert (first["total"], first["backend"], first["arguments"]) == (2, "ds_shm", ["-n", "5"])
    if launcher == "ds-accel" and len(os.sched_getaffinity(0)) > 1:
        assert sorted(first["cpus"] + second["cpus"]) == sorted(os.sched_getaffinity(0))
        assert 1 <= first["threads"] <= len(first["cpus"])


def test_a_failing_rank_is_named_and_its_status_passed_on(tmp_path):
    (tmp_path / "fail.py").write_text("import os; raise SystemExit(7 * int(os.environ['RANK']))")
    done = run_cli("launch", "-n", 2, tmp_path / "fail.py", check=False, DS_ACCEL_DEVICE="cpu")
    assert done.returncode == 7
    assert done.stderr.endswith("rank 1 ended with status 7\n")


@pytest.mark.parametrize(("count", "message"), [("0", "at least 1"), ("2", "no script nowhere.py")])
def test_bad_arguments(count, message):
    assert message in run_cli("launch", "-n", count, "nowhere.py", check=False).stderr


def test_each_rank_opens_its_own_device(site, monkeypatch):
    import ds_accel

    source = """
        from ds_accel import Accelerator
        class Cards(Accelerator):
            module = None
            def device_count(self): return 4
            def set_device(self, index): self.chosen = index
        @hookimpl
        def ds_devices():
            return [DeviceOffer(name="cards", device_type="meta", probe=Probe.ready,
                                load=lambda: Cards)]
    """
    site.install("cards", source)
    monkeypatch.setenv("DS_ACCEL_DEVICE_INDEX", "4")
    with pytest.raises(ds_accel.DeviceError, match="out of range"):
        ds_accel.get_accelerator("cards")
    monkeypatch.setenv("DS_ACCEL_DEVICE_INDEX", "3")
    assert ds_accel.get_accelerator("cards").chosen == 3


def test_interleaved_nodes_and_hyperthreads(tmp_path):
    for cpu in range(8):
        (tmp_path / f"cpu{cpu}/node{cpu % 2}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology").mkdir()
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(
            f"{cpu % 4},{cpu % 4 + 4}"
        )
    nodes = read_nodes(range(7), tmp_path)
    assert share_out(nodes, 2) == [[[0, 4], [2, 6]], [[1, 5], [3]]]
    assert share_out(nodes, 4) == [[[0, 4]], [[2, 6]], [[1, 5]], [[3]]]
    assert share_out(nodes, 8) is None


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(1, 2), st.data())
def test_shares_are_disjoint_complete_and_within_a_node(node_sizes, siblings, data):
    nodes = [
        [[100 * node + 10 * core + thread for thread in range(siblings)] for core in range(size)]
        for node, size in enumerate(node_sizes)
    ]
    everything = [cpu for node in nodes for core in node for cpu in core]
    ranks = data.draw(st.integers(1, len(everything)))
    shares = [[cpu for core in share for cpu in core] for share in share_out(nodes, ranks)]
    assert len(shares) == ranks and all(shares)
    assert sorted(cpu for share in shares for cpu in share) == everything
    assert ranks < len(nodes) or all(len({cpu // 100 for cpu in share}) == 1 for share in shares)
