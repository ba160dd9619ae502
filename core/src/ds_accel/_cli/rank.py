"""Takes one rank's cores, threads and device, then becomes the rank's command."""

import json
import os
import sys

from ds_accel._selection import INDEX_VARIABLE

PLAN_VARIABLE = "DS_ACCEL_LAUNCH_PLAN"

if __name__ == "__main__":
    local_rank = os.environ["LOCAL_RANK"]
    share = json.loads(os.environ.pop(PLAN_VARIABLE))[int(local_rank)]
    os.sched_setaffinity(0, share["cpus"])  # memory follows: Linux allocates on the node at hand
    os.environ.update({"OMP_NUM_THREADS": share["threads"], INDEX_VARIABLE: local_rank})
    try:
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        sys.exit(f"ds-accel launch: cannot run {sys.argv[1]}: {error.strerror}")
