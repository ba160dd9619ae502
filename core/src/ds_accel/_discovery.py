"""Finding installed plugins, one by one, so that a faulty one harms no other."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import pluggy

from ds_accel import hookspecs
from ds_accel._foreign import PLUGIN_FAULTS, describe, load
from ds_accel.offers import Command, DeviceOffer, KernelOffer, OpOffer

if TYPE_CHECKING:
    from importlib_metadata import EntryPoint

GROUP_PREFIX = "ds_accel.plugins.v"
GROUP = f"{GROUP_PREFIX}{hookspecs.API_MAJOR}"
REFERENCE = "reference"
BUILT_IN = "ds_accel._builtins"
CORE_COMMANDS = {
    "plugins": "list installed plugins, and why any is excluded",
    "devices": "list devices, their state, and the one selected",
    "ops": "show which kernel serves each op",
    "check": "check that plugins keep their contracts",
    "launch": "run a script on several ranks, each with its own cores and device",
}

_Offer = TypeVar("_Offer")


@dataclass
class Plugin:
    name: str
    distribution: str
    version: str
    target: str
    status: str = "active"
    reason: str = ""
    module: object = None
    devices: list[DeviceOffer] = field(default_factory=list)
    contracts: list[OpOffer] = field(default_factory=list)
    kernels: list[KernelOffer] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)

    def claims(self) -> list[str]:
        """The names that no other plugin may use."""
        return [
            f"plugin name {self.name!r}",
            *(f"device name {offer.name!r}" for offer in self.devices),
            *(f"op name {label(offer.name, offer.format)!r}" for offer in self.contracts),
            *(f"{label(o.op, o.format)} kernel name {o.name!r}" for o in self.kernels),
            *(f"command name {command.name!r}" for command in self.commands),
        ]

    def exclude(self, reason: str, status: str = "excluded") -> None:
        self.status, self.reason, self.module = status, reason, None
        self.devices, self.contracts, self.kernels, self.commands = [], [], [], []


def label(op: str, format: str | None) -> str:
    return f"{op}[{format}]" if format else op


class Registry:
    """Every installed plugin, with the reason for each one that is not active."""

    def __init__(self, plugins: Iterable[Plugin]) -> None:
        self._manager = _new_manager()
        self._owners = {f"command name {name!r}": "the core" for name in CORE_COMMANDS}
        self.plugins = sorted(plugins, key=_precedence)
        # The built-ins go first, so that their names are theirs. They are not listed as a plugin.
        core = Plugin("(built in)", "the core", "", BUILT_IN)
        _ask(core, lambda: load(BUILT_IN))
        for plugin in (core, *self.active):
            self._admit(plugin)
        self.contracts = {
            label(offer.name, offer.format): (plugin, offer)
            for plugin in (core, *self.active)
            for offer in plugin.contracts
        }

    @property
    def active(self) -> list[Plugin]:
        return [plugin for plugin in self.plugins if plugin.status == "active"]

    def exclusions(self) -> list[str]:
        return [
            f"plugin {plugin.name!r} is {plugin.status}: {plugin.reason}"
            for plugin in self.plugins
            if plugin.status != "active"
        ]

    def wraps(self, plugin: str, hook: str) -> bool:
        impls = getattr(self._manager.hook, hook).get_hookimpls()
        return any(i.plugin_name == plugin and (i.wrapper or i.hookwrapper) for i in impls)

    def ask(
        self,
        hook: str,
        device: str | None,
        accelerator: object,
        default: object,
        wrappers: Collection[str] | None,
    ) -> Any:
        """The device's owner's answer, or the default, through these plugins' wrappers or all."""
        manager = _new_manager()
        answer = hookspecs.hookimpl(specname=hook, trylast=True)(lambda: default)
        manager.register(type("Default", (), {hook: staticmethod(answer)}))
        for plugin in self.active:
            is_owner = any(offer.name == device for offer in plugin.devices)
            is_wanted = wrappers is None or plugin.name in wrappers
            if is_owner or (is_wanted and self.wraps(plugin.name, hook)):
                manager.register(plugin.module, plugin.name)
        return getattr(manager.hook, hook)(accelerator=accelerator)

    def _admit(self, plugin: Plugin) -> None:
        claims = Counter(plugin.claims())
        for claim, count in claims.items():
            if count > 1:
                return plugin.exclude(f"it uses the {claim} twice")
            if claim in self._owners:
                return plugin.exclude(f"it repeats the {claim} of {self._owners[claim]}")
        if self._manager.is_registered(plugin.module):
            return plugin.exclude(f"{plugin.target} is already registered under another name")
        self._manager.register(plugin.module, plugin.name)
        self._owners.update(dict.fromkeys(claims, plugin.distribution))
        return None


def _new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("ds_accel")
    manager.add_hookspecs(hookspecs)
    return manager


def _precedence(plugin: Plugin) -> tuple[bool, str, str]:
    # A contested name stays with the conventionally named package, whatever the install order.
    distribution = re.sub(r"[-_.]+", "-", plugin.distribution.lower())
    return distribution != f"ds-accel-{plugin.name}", distribution, plugin.name


def _open(entry: EntryPoint) -> Plugin:
    plugin = Plugin(entry.name, "unknown", "unknown", entry.value)
    try:
        if entry.dist is not None:
            plugin.distribution, plugin.version = str(entry.dist.name), str(entry.dist.version)
    except PLUGIN_FAULTS as error:
        plugin.exclude(f"reading its metadata failed: {describe(error)}")
        return plugin
    if entry.group == GROUP:
        _ask(plugin, entry.load)
    else:
        theirs = entry.group.removeprefix(GROUP_PREFIX)
        reason = f"it targets plugin API v{theirs}; this core speaks v{hookspecs.API_MAJOR}"
        plugin.exclude(reason, "incompatible")
    return plugin


def _ask(plugin: Plugin, import_module: Callable[[], object]) -> None:
    doing = f"importing {plugin.target}"
    try:
        plugin.module = import_module()
        doing = "checking its hooks"
        alone = _new_manager()
        alone.register(plugin.module)
        alone.check_pending()
        doing = "ds_devices()"
        plugin.devices = _offers(alone.hook.ds_devices(), DeviceOffer)
        doing = "ds_contracts()"
        plugin.contracts = _offers(alone.hook.ds_contracts(), OpOffer)
        doing = "ds_ops()"
        plugin.kernels = _offers(alone.hook.ds_ops(), KernelOffer)
        if any(offer.name == REFERENCE for offer in plugin.kernels):
            raise ValueError(f"the kernel name {REFERENCE!r} belongs to the core")
        doing = "ds_commands()"
        plugin.commands = _offers(alone.hook.ds_commands(), Command)
    except PLUGIN_FAULTS as error:
        plugin.exclude(f"{doing} failed: {describe(error)}")


def _offers(answers: list[Iterable[object]], kind: type[_Offer]) -> list[_Offer]:
    offers = []
    for answer in answers:
        for offer in answer:
            if not isinstance(offer, kind):
                raise TypeError(f"it returned {offer!r}, not a {kind.__name__}")
            offers.append(offer)
    return offers


def _installed_plugins() -> list[Plugin]:
    import importlib_metadata  # slow to import, and `import ds_accel` does not need it

    found: dict[tuple[str, str, str, str], EntryPoint] = {}
    unreadable = []
    for distribution in importlib_metadata.distributions():
        try:
            for entry in distribution.entry_points:
                if entry.group.startswith(GROUP_PREFIX):
                    # One package may be visible through several entries of sys.path.
                    key = str(distribution.name), entry.group, entry.name, entry.value
                    found.setdefault(key, entry)
        except Exception as error:  # a malformed entry_points.txt, in any package at all
            with contextlib.suppress(Exception):
                if GROUP_PREFIX in (distribution.read_text("entry_points.txt") or ""):
                    plugin = Plugin("?", str(distribution.name), str(distribution.version), "")
                    plugin.exclude(f"its entry points are malformed: {describe(error)}")
                    unreadable.append(plugin)
    current = {(package, name) for package, group, name, _ in found if group == GROUP}
    return unreadable + [
        _open(entry)
        for (package, group, name, _), entry in found.items()
        if group == GROUP or (package, name) not in current  # one package may serve two majors
    ]


@functools.cache
def registry() -> Registry:
    return Registry(_installed_plugins())
