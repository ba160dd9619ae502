"""Switching on, and refusing to."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.processes import run, run_python
from support.ranks import run_ranks


@pytest.mark.parametrize("value", ["", "0"])
def test_switched_off_it_imports_nothing_and_hooks_nothing(value):
    source = "import sys; print([m for m in sys.modules if m.startswith('ds_')], sys.meta_path)"
    output = run_python(source, DS_ACCEL_DEEPSPEED=value).stdout
    assert output.startswith("[] ") and "ds_deepspeed" not in output


def test_switched_on_it_waits_for_deepspeed_without_importing_torch():
    source = """
        import importlib.util, sys
        assert importlib.util.find_spec("deepspeed").origin.endswith("__init__.py")
        print(sys.meta_path[0], {"torch", "ds_accel", "deepspeed"} & set(sys.modules))
    """
    output = run([sys.executable, "-c", "if 1:" + source], DS_ACCEL_DEEPSPEED="1").stdout
    assert "ds_deepspeed" in output and output.endswith("set()\n")


def too_late(rank):
    import deepspeed

    import ds_deepspeed
    from ds_accel import ConfigurationError

    with pytest.raises(ConfigurationError, match=r"already imported.*DS_ACCEL_DEEPSPEED=1"):
        ds_deepspeed.install()
    return ds_deepspeed.is_active(), type(deepspeed.get_accelerator()).__name__


def test_installing_too_late_raises_and_changes_nothing():
    assert run_ranks(too_late, 1, backend=None, DS_ACCELERATOR="cpu") == [
        (False, "CPU_Accelerator")
    ]


def refused(rank, path, message, tries):
    import ds_deepspeed
    from ds_accel import ConfigurationError
    from ds_cpu import _allocator, _overrides

    sys.path.insert(0, path)
    ds_deepspeed.install()
    for _ in range(tries):
        with pytest.raises(ConfigurationError, match=message):
            import deepspeed  # noqa: F401
    left = [name for name in sys.modules if name.split(".")[0] == "deepspeed"]
    return ds_deepspeed.is_active(), left, _overrides._active, _allocator._caching


def edited_deepspeed(folder, file, old, new):
    original = Path(find_spec("deepspeed").origin).parent
    shutil.copytree(
        original, folder / "deepspeed", copy_function=lambda a, b: Path(b).symlink_to(a)
    )
    text = (original / file).read_text()
    assert old in text
    (folder / "deepspeed" / file).unlink()
    (folder / "deepspeed" / file).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("file", "old", "new", "message", "tries"),
    [
        ("accelerator/abstract_accelerator.py", "def empty_cache", "def warp", "needs warp", 2),
        ("accelerator/abstract_accelerator.py", "(self, graph)", "(self, graph, n)", "graph, n", 1),
        ("comm/torch.py", "new_group(self, ranks)", "new_group(self, ranks, x=0)", "new_group", 1),
    ],
)
def test_another_interface_fails_the_import_whole(tmp_path, file, old, new, message, tries):
    edited_deepspeed(tmp_path, file, old, new)
    message += r".*pip install 'deepspeed>=0\.20"
    env = {"PYTHONDONTWRITEBYTECODE": "1", "DS_CPU_FAST_BF16": "1"}
    results = run_ranks(refused, 1, str(tmp_path), message, tries, backend=None, **env)
    assert results == [(False, [], [], False)]


def test_a_contradicting_ds_accelerator_is_refused():
    results = run_ranks(refused, 1, ".", "Unset DS_ACC", 1, backend=None, DS_ACCELERATOR="cuda")
    assert results == [(False, [], [], False)]


def test_a_mistyped_value_is_refused():
    done = run_python("import deepspeed", check=False, DS_ACCEL_DEEPSPEED="yes")
    assert "DS_ACCEL_DEEPSPEED takes 0 or 1, not 'yes'" in done.stderr
