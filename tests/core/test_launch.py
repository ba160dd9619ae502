import contextlib
import json
import os
import select
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_accel._cli import lifeline, rank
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


@contextlib.contextmanager
def launched(*arguments, **env):
    with subprocess.Popen(
        [sys.executable, "-m", "ds_accel", "launch", "-n", "2", *map(str, arguments)],
        env={**os.environ, "DS_ACCEL_DEVICE": "cpu", **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            yield job
        finally:
            job.kill()


def said(job):
    return [line for line in job.stderr.read().splitlines() if "must share" not in line]


def ends_within(pid, seconds):
    """Ends the process itself if not."""
    try:
        handle = os.pidfd_open(pid)
    except ProcessLookupError:
        return True
    ended = bool(select.select([handle], [], [], seconds)[0])
    if not ended:
        signal.pidfd_send_signal(handle, signal.SIGKILL)
    os.close(handle)
    return ended


LEAVES = """
import os, sys, time, torch.distributed as dist
dist.init_process_group(sys.argv[1])
dist.barrier()
if dist.get_rank() == 1:
    if sys.argv[1] == "ds_shm":
        os.kill(os.getpid(), 9)
    dist.destroy_process_group()
    time.sleep(1)  # so that rank 0 fails first
    raise SystemExit(7)
dist.barrier()
"""


@pytest.mark.parametrize(
    ("backend", "status", "ending"),
    [
        ("gloo", 7, "status 7"),
        ("ds_shm", 137, "SIGKILL; the kernel's out-of-memory killer ends processes that way"),
    ],
)
def test_only_the_rank_that_failed_is_heard_of(tmp_path, backend, status, ending):
    (tmp_path / "leaves.py").write_text(f"import ds_accel; ds_accel.get_accelerator(){LEAVES}")
    with launched(tmp_path / "leaves.py", backend) as job:
        assert said(job) == [f"ds-accel launch: rank 1 ended with {ending}"]
        assert job.wait() == status


def test_an_error_that_ranks_share_is_printed_once_for_each_start(site):
    source = """
        import os, signal, ds_accel
        def fail(arguments):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            start, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
            if start != "2" or rank == "1":
                raise ds_accel.DsAccelError("mine" if start == "2" else "ours")
        @hookimpl
        def ds_commands():
            return [Command(name="fail", help="fails", load=lambda: fail)]
    """
    site.install("failing", source)
    with launched("--max-restarts", 2, "-m", "ds_accel", "fail", PYTHONPATH=str(site.path)) as job:
        assert said(job) == [
            *["ds-accel fail: ours"] * 2,
            "ds-accel fail: mine",
            "ds-accel launch: rank 1 ended with status 1",
        ]


@pytest.mark.parametrize(("how", "status"), [("interrupt", 130), ("close", 141)])
def test_ctrl_c_and_a_closed_pipe_end_the_job_in_silence(tmp_path, how, status):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    (tmp_path / "talk.py").write_text(
        "import os, sys, time\n"
        "facts = [os.environ['RANK'], sys.modules['sitecustomize'].MARK, os.getenv('PYTHONPATH')]\n"
        "while True: sys.stdout.write(' '.join(facts) + '\\n'); time.sleep(0.05)"
    )
    with launched(tmp_path / "talk.py", PYTHONPATH=str(tmp_path)) as job:
        lines = set()
        while len(lines) < 2 and "" not in lines:
            lines.add(job.stdout.readline())
        assert lines == {f"{rank} theirs {tmp_path}\n" for rank in range(2)}
        job.stdout.close() if how == "close" else job.send_signal(signal.SIGINT)
        assert (said(job), job.wait()) == ([], status)


def test_a_killed_launcher_takes_wrappers_and_their_children_along(tmp_path):
    (tmp_path / "run.sh").write_text("trap '' TERM HUP IO; sleep 100 & echo $$ $!; wait")
    with launched("--no-python", "sh", tmp_path / "run.sh") as job:
        pids = [int(pid) for _ in range(2) for pid in job.stdout.readline().split()]
    assert [ends_within(pid, 10) for pid in pids] == [True] * 4


def start_rank(launcher, address, script):
    shares = [{"cpus": sorted(os.sched_getaffinity(0)), "threads": "1"}]
    plan = {"launcher": launcher, "lifeline": address, "shares": shares, "python": False}
    return subprocess.run(
        [sys.executable, "-m", rank.__name__, "sh", "-c", script],
        env={**os.environ, "LOCAL_RANK": "0", rank.PLAN_VARIABLE: json.dumps(plan)},
        stdout=subprocess.PIPE,
        start_new_session=True,
    )


def test_a_rank_whose_launcher_is_already_dead_does_not_start():
    with subprocess.Popen(["true"]) as launcher, lifeline.offer() as address:
        pass
    done = start_rank(launcher.pid, address, "echo started")
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, b"")


def test_an_orderly_end_spares_what_a_rank_left_running():
    with lifeline.offer() as address:
        done = start_rank(os.getpid(), address, "sleep 100 >/dev/null & echo $!")
    assert not ends_within(int(done.stdout), 0.2)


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


@pytest.mark.parametrize("maker", ["intel", "arm"])
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_ranks_get_the_same_mix_of_fast_and_slow_cores(tmp_path, maker, ranks):
    system = tmp_path / "system/cpu"
    files = {tmp_path / "cpu_atom/cpus": "8-22,23"} if maker == "intel" else {}
    for cpu in range(24) if maker == "arm" else ():
        files[system / f"cpu{cpu}/cpu_capacity"] = "1024" if cpu < 8 else "446"
    for path, text in files.items():
        path.parent.mkdir(parents=True)
        path.write_text(f"{text}\n")
    for share in share_out(read_nodes(range(24), system), ranks):
        assert (sum(cpu < 8 for (cpu,) in share), len(share)) == (8 // ranks, 24 // ranks)
