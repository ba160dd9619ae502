"""Takes one rank's cores, threads and device, then becomes the rank's command."""

import json
import os
import signal
import sys

from ds_accel._cli import lifeline
from ds_accel._selection import INDEX_VARIABLE

PLAN_VARIABLE = "DS_ACCEL_LAUNCH_PLAN"


def startup_path() -> str:
    """A PYTHONPATH on which the next Python finds `startup/sitecustomize.py`."""
    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
    return os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


if __name__ == "__main__":
    local_rank = os.environ["LOCAL_RANK"]
    plan = json.loads(os.environ.pop(PLAN_VARIABLE))
    lifeline.hold(plan["launcher"], plan["lifeline"])
    share = plan["shares"][int(local_rank)]
    os.sched_setaffinity(0, share["cpus"])  # memory follows: Linux allocates on the node at hand
    os.environ.update({"OMP_NUM_THREADS": share["threads"], INDEX_VARIABLE: local_rank})
    if plan["python"]:
        os.environ["PYTHONPATH"] = startup_path()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    try:
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        sys.exit(f"ds-accel launch: cannot run {sys.argv[1]}: {error.strerror}")
