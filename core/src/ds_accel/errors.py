"""What ds-accel raises and warns about."""


class DsAccelError(RuntimeError):
    """Base of ds-accel's own errors. The command line prints these without a traceback."""


class DeviceError(DsAccelError):
    """A device is unknown, absent or broken."""


class KernelError(DsAccelError):
    """A pinned kernel cannot serve a call."""


class ConfigurationError(DsAccelError):
    """An explicit setting cannot be honoured. Nothing falls back past this error."""


class UnsupportedError(DsAccelError):
    """The installed torch or transformers lacks something that a feature relies on."""


class FallbackWarning(UserWarning):
    """Work goes to a slower path than the machine may allow."""


class PluginWarning(UserWarning):
    """A plugin is missing, excluded or faulty."""
