"""Running the native library on another processor, through qemu-user."""

import importlib.util
from array import array

import pytest
import torch

from support.processes import ROOT, run

BASE = 0x2000000000  # where call_library.c maps the arena
GUARD = 0x5A


class Emulated:
    """The library as the real build hook makes it, with memory shared through a file."""

    def __init__(self, folder, compiler, emulator, library=None):
        self.library = library or folder / "libds_cpu.so"
        if library is None:
            spec = importlib.util.spec_from_file_location(
                "b", ROOT / "plugins/ds_cpu/hatch_build.py"
            )
            spec.loader.exec_module(hook := importlib.util.module_from_spec(spec))
            hook.build_library([compiler], self.library)
        run(
            [
                compiler,
                f"-I{ROOT}/plugins/ds_cpu/csrc",
                ROOT / "tests/fixtures/call_library.c",
                "-ldl",
                "-o",
                folder / "call",
            ]
        )
        self.command = [*emulator, folder / "call", self.library, folder / "arena"]
        self.arena = torch.from_file(str(folder / "arena"), True, 2**23, dtype=torch.uint8)
        self.clear()

    def clear(self):
        self.arena.fill_(GUARD)
        self.used = torch.zeros_like(self.arena, dtype=torch.bool)
        self.end = 64

    def place(self, value):
        """A copy of a tensor, or of raw bytes, inside the arena and between guards."""
        if not isinstance(value, torch.Tensor):
            value = torch.frombuffer(bytearray(value), dtype=torch.uint8)
        span = slice(self.end, self.end + value.nbytes)
        self.used[span] = True
        self.end += value.nbytes // 8 * 8 + 72
        return self.arena[span].view(value.dtype).view(value.shape).copy_(value.detach())

    def address(self, placed):
        return placed.data_ptr() - self.arena.data_ptr() + BASE

    def table(self, placed):
        return self.address(self.place(torch.tensor([self.address(t) for t in placed])))

    def call(self, variant, function, *arguments, check=True):
        numbers = [self.address(a) if isinstance(a, torch.Tensor) else a for a in arguments]
        status = run([*self.command, variant, function, *numbers], check=check).returncode
        assert (self.arena[~self.used] == GUARD).all(), "the kernel wrote outside its buffers"
        return status

    def kernel(self, module, op, variant):
        """The plugin's own Python for `op`, with its native call made under the emulator."""

        def native(name, count):
            def call(_, *arguments):
                arguments = [self._moved(name, a) if isinstance(a, bytes) else a for a in arguments]
                self.call(variant, name, *arguments)

            return call

        def run(*arguments):
            self.clear()
            placed = [self.place(a) if isinstance(a, torch.Tensor) else a for a in arguments]
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(module, "function", native)
                getattr(module, op)("emulated")(*placed)
            for ours, theirs in zip(arguments, placed, strict=True):
                if isinstance(ours, torch.Tensor):
                    ours.copy_(theirs)

        return run

    def _moved(self, name, structure):
        """A packed structure whose pointers are where the emulator has the arena."""
        start, fields = self.arena.data_ptr(), array("q", structure)
        if name == "ds_linear":  # its scratch
            fields[3] = self.place(
                torch.empty(min(128, fields[5] + -fields[5] % 32) * fields[7])
            ).data_ptr()
        moved = [f - start + BASE if 0 <= f - start < len(self.arena) else f for f in fields]
        return self.place(array("q", moved))
