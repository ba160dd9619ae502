"""CPUAdam on a device whose copies really happen later."""

import threading
import time
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

from ds_accel.optim import FusedAdam
from ds_train import CPUAdam
from support.adam import DTYPES, Twins, assert_identical, make_params, set_grads, snapshot
from support.simulated import simulated_accelerator

SHAPES = [(5,), (300,), (0,), (7, 9), (130,)]
BUCKET = 64


class SlowCopies(TorchFunctionMode):
    """Puts non-blocking copies on the current stream, as a driver does."""

    def __init__(self, driver):
        super().__init__()
        self.driver, self.queued, self.most_in_flight, self.count = driver, [], 0, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.copy_ or not (kwargs or {}).get("non_blocking"):
            return function(*args, **(kwargs or {}))
        target, source = (tensor.detach() for tensor in args)
        self.queued.append(source.numel())
        self.most_in_flight, self.count = max(self.most_in_flight, sum(self.queued)), self.count + 1

        def arrive():
            time.sleep(0.002)
            target.copy_(source)
            self.queued.remove(source.numel())

        self.driver.launch(arrive)
        return args[0]


def train_on(device, dtype, clip=None, until_stepped=False):
    """Gradients are written late and weights are read at once, both on the compute stream."""
    params, seen, expected = make_params(SHAPES, dtype), [], []
    twins = [param.detach().clone().requires_grad_() for param in params]
    settings = {"lr": 0.1, "amsgrad": True, "max_grad_norm": clip}
    ours = CPUAdam(params, bucket_size=BUCKET, accelerator=device, **settings)
    theirs, copies = FusedAdam(twins, **settings), SlowCopies(device.module)
    set_grads(params)
    for _ in range(3):
        set_grads(twins)
        theirs.step()
        expected.append(snapshot(theirs)[0])
        grads = [twin.grad for twin in twins]
        stepped = threading.Event()
        device.module.launch(partial(stepped.wait, 1 if until_stepped else 0.02))
        device.module.launch(lambda g=grads: torch._foreach_copy_([p.grad for p in params], g))
        if clip:
            device.synchronize()  # the simulation computes norms on the host
        with copies:
            ours.step()
        stepped.set()
        device.module.launch(lambda: seen.append([param.detach().clone() for param in params]))
    waits = device.module.host_waits, device.module.stream_waits
    device.synchronize()
    return (seen, snapshot(ours)), (expected, snapshot(theirs)), copies, waits


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("clip", [None, 1e3])
def test_no_stale_read_and_bounded_memory_in_flight(native_kernel, dtype, clip):
    with simulated_accelerator() as device:
        actual, expected, copies, _ = train_on(device, dtype, clip)
    assert_identical(actual, expected)
    # More than one bucket shows overlap. At most: two coming down with gradients, two going up.
    assert 2 * BUCKET < copies.most_in_flight <= 6 * BUCKET


def test_without_the_waits_the_simulation_does_go_wrong():
    with simulated_accelerator(resolves_data_dependency=True) as device:  # a false claim
        actual, expected, _, _ = train_on(device, torch.float32, until_stepped=True)
    assert not torch.equal(actual[0][0][1], expected[0][0][1])


def test_a_device_that_handles_both_waits_only_for_what_the_host_must_read():
    facts = {"resolves_data_dependency": True, "handles_memory_backpressure": True}
    with simulated_accelerator(**facts) as device:
        device.module.Stream = device.module.default_stream  # one queue orders everything
        actual, expected, _, (host_waits, stream_waits) = train_on(device, torch.bfloat16)
    assert_identical(actual, expected)
    assert stream_waits == 0
    assert host_waits <= 3 * 8  # one for each bucket of each step


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_clipping_skipping_and_weights_written_by_the_user(native_kernel, dtype):
    with simulated_accelerator() as device:

        def offloaded(params, **settings):
            return CPUAdam(params, bucket_size=BUCKET, accelerator=device, **settings)

        twins = Twins(make_params(SHAPES, dtype), offloaded, clip=1.0, lr=0.01)
        twins.run()
        twins.params[1].data[:100] = twins.exact[1].data[:100] = 2
        twins.run()
        before = snapshot(twins.ours)
        twins.params[-1].grad[0] = torch.nan
        twins.ours.step()
    assert twins.ours.step_skipped
    assert_identical(snapshot(twins.ours), before)


class OnSecondDevice(torch.nn.Parameter):
    device = torch.device("cpu", 1)


def stepped_on(device, params, copies):
    twins = [param.detach().clone().requires_grad_() for param in params]
    set_grads(twins)
    for param, twin in zip(params, twins, strict=True):
        param.grad = type(param)(twin.grad, requires_grad=False)
    FusedAdam(twins, lr=0.1).step()
    with copies:
        CPUAdam(params, lr=0.1, bucket_size=BUCKET, accelerator=device).step()
    device.synchronize()
    return [param.tolist() for param in params], [twin.tolist() for twin in twins]


def test_two_devices_do_not_share_buffers():
    params = [torch.nn.Parameter(torch.zeros(BUCKET)), OnSecondDevice(torch.ones(BUCKET))]

    class LateUploads(SlowCopies):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.copy_ and args[0].data_ptr() == params[0].data_ptr():
                self.driver.launch(partial(time.sleep, 0.2))
            return super().__torch_function__(function, types, args, kwargs)

    with simulated_accelerator(devices=2) as device:
        actual, expected = stepped_on(device, params, LateUploads(device.module))
    assert actual == expected


@pytest.mark.parametrize("admits_it", [False, True])
def test_a_device_whose_events_do_not_cover_copies_gets_blocking_ones(admits_it):
    with simulated_accelerator(supports_async_host_copies=not admits_it) as device:
        callbacks = device.Stream()  # where such a copy ends, unseen by any event
        callbacks.launch(partial(time.sleep, 0.3))
        actual, expected = stepped_on(
            device, list(map(torch.nn.Parameter, make_params(SHAPES))), SlowCopies(callbacks)
        )
    assert (actual == expected) == admits_it


def test_a_model_on_the_host_is_stepped_in_place(native_kernel):
    twins = Twins(make_params(SHAPES, torch.bfloat16), CPUAdam, clip=1.0)
    with SlowCopies(None) as copies:
        twins.run()
    assert copies.count == 0


def test_a_bad_bucket_size_raises():
    with pytest.raises(ValueError, match="bucket_size"):
        CPUAdam(make_params(), bucket_size=0)
