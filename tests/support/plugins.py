"""Throwaway plugins, installed the way pip would: a module and its metadata."""

import importlib
import os
import sys
import textwrap

import ds_models._plugin
import ds_train._plugin
from ds_accel import _builtins, _discovery, _dispatch, _selection
from ds_models import families
from support.processes import run_cli

HEADER = "from ds_accel import Command, DeviceOffer, KernelOffer, OpOffer, Probe, hookimpl\n"


def forget_plugins():
    for cached in (_discovery.registry, _selection._best_name, _selection._open):
        cached.cache_clear()
    _selection.accelerator_of.cache_clear()
    _dispatch.declared.cache_clear()
    for selector in _dispatch.selectors:
        selector.forget()
        selector._warned.clear()
    families.installed.cache_clear()


def built_in_ops():
    """Those of the core and of this repository's plugins."""
    plugins = _builtins, ds_models._plugin, ds_train._plugin
    offers = [offer for plugin in plugins for offer in plugin.ds_contracts()]
    labels = [_discovery.label(offer.name, offer.format) for offer in offers]
    return {label: _dispatch.declared(label) for label in labels}


class Site:
    def __init__(self, path):
        self.path = path
        self.modules = []
        path.mkdir()

    def install(self, name, source, package=None, major=1, entry=None):
        package = package or f"test-{name}"
        module = package.replace("-", "_")
        (self.path / f"{module}.py").write_text(HEADER + textwrap.dedent(source))
        info = self.path / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        group, target = entry or (f"ds_accel.plugins.v{major}", "")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}{target}\n")
        self.modules.append(module)
        os.utime(self.path, ns=(0, len(self.modules) * 10**9))  # listings are cached by mtime
        importlib.invalidate_caches()
        forget_plugins()

    def device(self, name, probe="Probe.ready()", priority=500, device=None, **options):
        source = f"""
            @hookimpl
            def ds_devices():
                return [DeviceOffer(name={device or name!r}, device_type="cpu",
                                    priority={priority}, probe=lambda: {probe},
                                    load="ds_accel.host:HostAccelerator")]
        """
        self.install(name, source, **options)

    def cli(self, *arguments, **env):
        return run_cli(*arguments, PYTHONPATH=os.pathsep.join(sys.path), **env)

    def unload(self):
        for module in self.modules:
            sys.modules.pop(module, None)
