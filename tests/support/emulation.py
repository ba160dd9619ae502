"""Running the native library on another processor, through qemu-user."""

import importlib.util
from functools import partial
from types import SimpleNamespace

import torch

from ds_cpu._structures import structure, text
from support.processes import ROOT, run

BASE = 0x2000000000  # where call_library.c maps the arena
GUARD = 0x5A
MARGIN = 2**18  # bytes that are guarded beyond the last buffer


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
                ROOT / "tests/fixtures/call_library.c",
                "-ldl",
                "-o",
                folder / "call",
            ]
        )
        self.command = [*emulator, folder / "call", self.library, folder / "arena"]
        self.arena = torch.from_file(str(folder / "arena"), True, 2**23, dtype=torch.uint8)
        self.used, self.end = torch.zeros_like(self.arena, dtype=torch.bool), len(self.arena)
        self.clear()

    def clear(self):
        self.arena[: self.end + MARGIN] = GUARD
        self.used[: self.end] = False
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
        return self.place(torch.tensor([self.address(t) for t in placed]))

    def call(self, variant, function, *arguments, check=True):
        numbers = [self.address(a) if isinstance(a, torch.Tensor) else a for a in arguments]
        status = run([*self.command, variant, function, *numbers], check=check).returncode
        near = slice(self.end + MARGIN)
        is_intact = (self.arena[near].numpy() == GUARD) | self.used[near].numpy()
        assert is_intact.all(), "the kernel wrote outside its buffers"
        return status

    def enter(self, variant, name, **values):
        """Call an entry point. Its pointers are tensors that have been placed."""
        for key, value in values.items():
            if isinstance(value, torch.Tensor):
                values[key] = SimpleNamespace(data_ptr=self.address(value).__int__)
        self.call(variant, name, self.place(structure(text(f"ds_{name}_takes")).pack(**values)), 1)

    def native(self, full_name):
        """Takes the place of the plugin's `Native`, and makes its calls under the emulator."""
        machine = self

        class Native:
            variant, _, extension = full_name.partition("-")

            def __getattr__(self, name):
                enter = partial(machine._enter_with_copies, self.variant, name)
                return lambda **values: partial(enter, values)

        return Native()

    def _enter_with_copies(self, variant, name, values):
        self.clear()
        tensors = {value for value in values.values() if isinstance(value, torch.Tensor)}
        placed = {tensor: self.place(tensor) for tensor in tensors}
        given = {key: placed[v] if isinstance(v, torch.Tensor) else v for key, v in values.items()}
        self.enter(variant, name, **given)
        for tensor, result in placed.items():
            tensor.copy_(result)
