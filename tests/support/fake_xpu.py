"""`torch.xpu`, faked over a real SYCL queue on the OpenCL CPU device, which shares host memory."""

import ctypes
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from ds_xpu import _plugin, _runtime
from support.processes import ROOT, run

LIBRARIES = Path(sys.prefix, "lib")


def build_queue_library(folder):
    command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", f"-I{sys.prefix}/include"]
    source, library = ROOT / "tests/fixtures/sycl_queue.cpp", folder / "queue.so"
    run([*command, source, LIBRARIES / "libsycl.so.9", f"-Wl,-rpath,{LIBRARIES}", "-o", library])
    return library


def install(queue_library):
    """For a process of its own: this cannot be undone."""
    os.environ["OCL_ICD_FILENAMES"] = str(LIBRARIES / "libintelocl.so")
    driver = ctypes.CDLL(str(queue_library))
    driver.make_queue.restype = ctypes.c_void_p
    queue = driver.make_queue()
    torch.version.xpu = "20260000"
    torch.xpu.device_count, torch.xpu.current_device = lambda: 1, lambda: 0
    torch.xpu.current_stream = lambda device=None: SimpleNamespace(sycl_queue=queue)
    torch.xpu.get_device_properties = lambda device=None: SimpleNamespace(has_fp64=True)
    torch.xpu.is_current_stream_capturing = lambda: False
    _plugin._DEVICE_TYPE = "cpu"
    call = _runtime._call

    def call_and_wait(*arguments):  # torch's host operations are not on the queue
        call(*arguments)
        driver.wait_for_queue(ctypes.c_void_p(queue))

    _runtime._call = call_and_wait
