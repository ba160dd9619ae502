"""The driver of an asynchronous device: each stream is a queue that a worker thread drains."""

import contextlib
import queue
import threading
import time


class Stream:
    def __init__(self, driver):
        self._driver = driver
        self._queue = queue.SimpleQueue()
        self._worker = threading.Thread(target=self._drain, daemon=True)
        self._worker.start()

    def _drain(self):
        for work in iter(self._queue.get, None):
            work()

    def launch(self, work):
        self._queue.put(work)

    def wait_event(self, event):
        self._driver.stream_waits += 1
        self.launch(event.done.wait)

    def wait_stream(self, other):
        event = Event(self._driver)
        event.record(other)
        self.wait_event(event)

    def synchronize(self):
        event = Event(self._driver)
        event.record(self)
        event.synchronize()

    def close(self):
        self._queue.put(None)
        self._worker.join(10)


class Event:
    def __init__(self, driver, enable_timing=False):
        self._driver = driver
        self._timed = enable_timing
        self.done = threading.Event()

    def record(self, stream=None):
        def reach():
            self._reached_at = time.perf_counter()
            self.done.set()

        (stream or self._driver.current_stream()).launch(reach)

    def query(self):
        return self.done.is_set()

    def synchronize(self):
        self._driver.host_waits += not self.query()
        assert self.done.wait(30), "the device is deadlocked"

    def elapsed_time(self, end):
        if not (self._timed and end._timed and self.query() and end.query()):
            raise RuntimeError("both events must be timed and complete")
        return (end._reached_at - self._reached_at) * 1000


class Driver:
    """Stands where `torch.cuda` would, and counts the waits that it is asked for."""

    def __init__(self, devices=1):
        self.host_waits = self.stream_waits = 0
        self._streams = []
        self._defaults = [self.Stream() for _ in range(devices)]  # nothing orders two devices
        self.set_device(0)

    def Stream(self):  # noqa: N802
        self._streams.append(Stream(self))
        return self._streams[-1]

    def Event(self, enable_timing=False):  # noqa: N802
        return Event(self, enable_timing)

    def current_stream(self):
        return self._current

    def default_stream(self):
        return self._default

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def launch(self, work):
        self._current.launch(work)

    def synchronize(self):
        for stream in self._streams:
            stream.synchronize()

    def device_count(self):
        return len(self._defaults)

    def current_device(self):
        return self._defaults.index(self._default)

    def set_device(self, index):
        self._current = self._default = self._defaults[index]

    def close(self):
        for stream in self._streams:
            stream.close()


@contextlib.contextmanager
def simulated_accelerator(name="simulated", devices=1, **facts):
    from ds_accel import Accelerator

    methods = {fact: lambda self, value=value: value for fact, value in facts.items()}
    accelerator = type("Simulated", (Accelerator,), methods)(name, "cpu")
    accelerator.module = Driver(devices)
    try:
        yield accelerator
    finally:
        accelerator.module.close()
