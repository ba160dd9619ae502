"""The process group that torch.distributed drives."""

# torch's stubs list overloads that it never calls on a subclass.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistBackendError, ProcessGroup, ReduceOp

from ds_cpu import BACKEND
from ds_cpu._shm import calls, staging
from ds_cpu._shm.calls import Call, Steps
from ds_cpu._shm.sequencer import Sequencer, ShmWork
from ds_cpu._shm.shortcut import with_shortcut
from ds_cpu._shm.transport import Transport

_SUM = ReduceOp.SUM

Tensors = list[Tensor]


class ShmProcessGroup(ProcessGroup):
    """What is not defined here, such as send and recv, reaches gloo through the base class."""

    def __init__(self, options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)  # type: ignore[call-arg]
        global_ranks = list(options.global_ranks_in_group) or list(range(size))
        self._transport = transport = Transport(options.store, rank, global_ranks, options.timeout)
        self._sequencer = Sequencer(
            transport.mailbox.leave if transport.mailbox else lambda _: None
        )
        # What ds_accel.distributed.inference_all_reduce looks for
        self.inference_all_reduce = with_shortcut(self._all_reduce_now, transport, self._sequencer)
        self._register_backend(torch.device("cpu"), self.BackendType.GLOO, transport.gloo)
        self._set_default_backend(self.BackendType.GLOO)

    @property
    def hosts(self) -> list[list[int]]:
        """The group's ranks, sorted into sets that share memory."""
        return self._transport.hosts

    def getBackendName(self) -> str:  # noqa: N802
        return BACKEND

    def set_timeout(self, timeout: timedelta) -> None:
        self._transport.timeout = timeout
        super().set_timeout(timeout)

    def shutdown(self) -> None:
        self._sequencer.close()
        if self._transport.mailbox:
            self._transport.mailbox.close()
        # The shortcut refers back to us, which would keep gloo's threads until a collection.
        self.inference_all_reduce = _refuse

    def abort(self) -> None:
        self._sequencer.fail("it aborted the group")

    def _all_reduce_now(self, tensor: Tensor, op: Any) -> None:
        self._sequencer.submit(self._all_reduce(tensor, op), [tensor], asynchronous=False)

    # Through shared memory

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = _SUM) -> Any:
        tensors = _listed(tensors)
        op = op if opts is None else getattr(opts, "reduceOp", opts)
        return self._run([self._all_reduce(_only(tensors), op)], tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        return self._run([self._all_reduce(t, _op(opts)) for t in tensors], tensors, opts)

    def broadcast(self, tensors: Any, opts: Any = 0) -> Any:
        tensors, root = _listed(tensors), getattr(opts, "rootRank", opts)
        self._check_root(root)
        staging.check(tensors, written=root != self._transport.rank)
        return self._run([staging.broadcast(self._transport, _only(tensors), root)], tensors, opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        return self._run([self._all_gather(outputs[0], _only(inputs))], outputs[0], opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Any:
        steps = [self._all_gather([row[i] for row in outputs], t) for i, t in enumerate(inputs)]
        return self._run(steps, [tensor for row in outputs for tensor in row], opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [source], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        steps = [self._all_gather([o], i) for o, i in zip(outputs, inputs, strict=True)]
        return self._run(steps, outputs, opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        if isinstance(outputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        return self._run(
            [self._reduce_scatter(_only(outputs), inputs[0], _op(opts))], outputs, opts
        )

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        steps = [
            self._reduce_scatter(o, [i], _op(opts)) for o, i in zip(outputs, inputs, strict=True)
        ]
        return self._run(steps, outputs, opts)

    def barrier(self, opts: Any = None) -> Any:
        return self._run([self._transport.agree(Call(calls.code_of(calls.AGREE), 0))], [], opts)

    # The same, as torch before 2.13 names them
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # Through gloo, but in turn with the rest and once the ranks are known to agree

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        self._check_root(opts.rootRank)
        call = _call("reduce", _only(tensors), calls.op_name(opts.reduceOp), opts.rootRank)
        return self._run([self._by_gloo(call, lambda g: g.reduce(tensors, opts))], tensors, opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        self._check_root(opts.rootRank)
        call = _call("gather", _only(inputs), root=opts.rootRank)
        steps = self._by_gloo(call, lambda gloo: gloo.gather(outputs, inputs, opts))
        return self._run([steps], outputs[0] if outputs else [], opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        self._check_root(opts.rootRank)
        call = _call("scatter", _only(outputs), root=opts.rootRank)
        steps = self._by_gloo(call, lambda gloo: gloo.scatter(outputs, inputs, opts))
        return self._run([steps], outputs, opts)

    def all_to_all_single(self, output: Tensor, source: Tensor, *splits_and_opts: Any) -> Any:
        call = _call("all_to_all", source)._replace(length=0)
        steps = self._by_gloo(call, lambda g: g.alltoall_base(output, source, *splits_and_opts))
        return self._run([steps], [output], splits_and_opts[-1])

    alltoall_base = all_to_all_single

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        call = _call("all_to_all", inputs[0])._replace(length=0)
        steps = self._by_gloo(call, lambda gloo: gloo.alltoall(outputs, inputs, opts))
        return self._run([steps], outputs, opts)

    # Each of these checks its arguments at once, and returns steps that run later.

    def _all_reduce(self, tensor: Tensor, op: Any) -> Steps:
        name = calls.op_name(op)
        if tensor.is_sparse:  # from sparse embeddings under DDP
            call = _call("all_reduce", tensor, name)._replace(length=-tensor.numel())
            return self._by_gloo(call, lambda gloo: gloo.allreduce([tensor], op))
        staging.check([tensor], written=True)
        _check_op(tensor, name)
        if calls.has_kernel(tensor.dtype, name):
            return staging.all_reduce(self._transport, tensor, name)
        return self._reduce_by_gloo(_call("all_reduce", tensor, name), tensor, [tensor], op)

    def _all_gather(self, outputs: Sequence[Tensor], source: Tensor) -> Steps:
        staging.check([source], written=False)
        staging.check(outputs, written=True)
        staging.check_parts(outputs, source, self._transport.size)
        return staging.all_gather(self._transport, outputs, source)

    def _reduce_scatter(self, output: Tensor, sources: Sequence[Tensor], op: Any) -> Steps:
        name = calls.op_name(op)
        staging.check(sources, written=False)
        staging.check([output], written=True)
        staging.check_parts(sources, output, self._transport.size)
        _check_op(output, name)
        if calls.has_kernel(output.dtype, name):
            return staging.reduce_scatter(self._transport, output, sources, name)
        call = _call("reduce_scatter", output, name)
        return self._reduce_by_gloo(call, output, sources, op, self._transport.rank)

    def _reduce_by_gloo(
        self, call: Call, output: Tensor, sources: Sequence[Tensor], op: Any, piece: int = 0
    ) -> Steps:
        whole = torch.cat([source.flatten() for source in sources])  # gloo ignores strides
        yield from self._by_gloo(call, lambda gloo: gloo.allreduce([whole], op))
        output.data.copy_(
            whole.narrow(0, piece * output.numel(), output.numel()).view(output.shape)
        )

    def _by_gloo(self, call: Call, start: Callable[[Any], Any]) -> Steps:
        yield from self._transport.agree(call)
        yield from self._transport.wait_for_gloo(lambda: start(self._transport.gloo))

    def _run(self, steps: Iterable[Steps], outputs: Tensors, opts: Any) -> ShmWork:
        chained = itertools.chain.from_iterable(steps)
        return self._sequencer.submit(chained, outputs, getattr(opts, "asyncOp", True))

    def _check_root(self, root: int) -> None:
        if not 0 <= root < self._transport.size:
            raise ValueError(f"root {root} is not a rank of this group of {self._transport.size}")


def _refuse(tensor: Tensor, op: Any) -> None:
    raise DistBackendError("ds_shm: the group has been destroyed")


def _call(name: str, tensor: Tensor, op: str = "SUM", root: int = 0) -> Call:
    length = tensor.numel() * (1 if "reduce" in name else tensor.element_size())
    return Call(calls.code_of(calls.NAMES.index(name), tensor.dtype, op, root), length)


def _check_op(tensor: Tensor, op: str) -> None:
    is_float = tensor.is_floating_point() or tensor.is_complex()
    if op == "PREMUL_SUM" or (op == "AVG" and not is_float) or (op[0] == "B" and is_float):
        raise ValueError(f"ds_shm cannot reduce {tensor.dtype} with {op}")


def _op(opts: Any) -> Any:
    return _SUM if opts is None else getattr(opts, "reduceOp", opts)


def _listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _only(tensors: Tensors) -> Tensor:
    if len(tensors) != 1:
        raise ValueError(f"ds_shm takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]
