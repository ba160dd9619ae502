"""Stages 0 and 1: DDP, made to average every gradient that a step uses.

DDP expects one backward pass for each forward pass, reaching just the parameters behind its
outputs. Loops also add penalties, call backward twice, and go around the wrapper.
"""

# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ds_accel import DsAccelError
from ds_train import _hooks, _internals, _names
from ds_train._process_group import extremes, fingerprint
from ds_train._zero import buffer_sync

# Other methods are left behind `.module`, since they might train without the wrapper.
_PASSED_ON = {"config", "generate", "generation_config", "save_pretrained", "merge_and_unload"}


class Replicated(DistributedDataParallel):
    _is_alone = False  # one rank has nothing to average, so its gradients need no buckets

    def __init__(self, module: nn.Module, find_unused_parameters: bool) -> None:
        self._is_alone = dist.get_world_size() == 1
        super().__init__(
            module,
            init_sync=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=find_unused_parameters,
        )
        self._averaging = _Averaging(self)

    def connect(self, optimizer: Optimizer) -> None:
        if dist.get_world_size() > 1:
            _hooks.before_update(optimizer, self._before_update)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return (self.module if self._is_alone else super().forward)(*inputs, **kwargs)

    def register_comm_hook(self, state: object, hook: Any) -> None:
        if self._is_alone:  # the hook expects buckets
            self.__setstate__({**self.__getstate__(), "_is_alone": False})
        super().register_comm_hook(state, hook)

    def _build_params_for_reducer(self) -> Any:
        params, sparse = super()._build_params_for_reducer()
        if not self._is_alone:
            return params, sparse
        smallest = min(range(len(params)), key=lambda n: params[n].numel())  # DDP wants one
        return [params[smallest]], [sparse[smallest]]

    def _build_debug_param_to_name_mapping(self, parameters: Any) -> Any:
        return {} if self._is_alone else super()._build_debug_param_to_name_mapping(parameters)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name) if name in _PASSED_ON else super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        del state["_averaging"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_alone = state.get("_is_alone", False) and dist.get_world_size() == 1
        super().__setstate__({**state, "_is_alone": is_alone})
        self._averaging = _Averaging(self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _post_forward(self, output: Any) -> Any:
        output = super()._post_forward(output)
        if torch.is_grad_enabled():
            self._refuse_new_parameters()
            self._averaging.after_forward(output, self.require_backward_grad_sync)
        return output

    def _before_update(self) -> None:
        self._refuse_new_parameters()
        averaging = self._averaging
        pending = averaging.take_pending()
        # Ranks that have joined take part in no collectives but DDP's own.
        if self.find_unused_parameters and not _internals.is_joining(self):
            self._assign_modules_buffers()
            facts = [fingerprint(buffer_sync.describe(self.named_module_buffers)), *pending]
            lowest, (highest, *pending) = extremes(facts, averaging.device)
            if lowest[0] != highest:
                buffer_sync.name_the_difference(self.named_module_buffers)
        averaging.average(pending)

    def _refuse_new_parameters(self) -> None:
        if dist.get_world_size() == 1:
            return
        for name, param in self.module.named_parameters():
            known = param in self._averaging.known or name in self.parameters_to_ignore
            if param.requires_grad and not known:
                raise DsAccelError(
                    f"{name} was frozen or absent at prepare(), so stages 0 and 1 cannot train "
                    "it; add it before prepare(), and freeze it afterwards"
                )

    def _assign_modules_buffers(self) -> None:
        ignored = set(map(_names.plain, self.parameters_to_ignore))
        buffers = buffer_sync.persistent(self.module)
        self.named_module_buffers = {n: b for n, b in buffers.items() if n not in ignored}
        self.modules_buffers = list(self.named_module_buffers.values())

    def _sync_module_buffers(self, authoritative_rank: int) -> None:
        buffer_sync.require_same(self.named_module_buffers, self._averaging.device)
        super()._sync_module_buffers(authoritative_rank)


class _Averaging:
    """Tells the reducer what each backward pass really reaches, and notes what it did not average.

    Those are averaged as the pass ends, or under `no_sync` by the step. Averaging again what is
    already an average changes nothing.
    """

    _backward: int

    def __init__(self, model: Any) -> None:
        self.params = _internals.reduced_parameters(model)
        self.known, self.device = set(self.params), self.params[0].device
        self._model = weakref.ref(model)
        self._reducer, self._finds_unused = model.reducer, model.find_unused_parameters
        self._nodes = list(map(_hooks.accumulator, self.params))
        for index, node in enumerate(self._nodes):
            node.register_prehook(_hooks.weakly(self._accumulate, index))
        with torch.enable_grad():  # the reducer finds parameters by walking back from tensors
            self._handles = [param.unsqueeze(0)[:0].sum() for param in self.params]
        self._pending: set[int] = set()  # with a gradient that has not been averaged
        self._marked: set[int] = set()  # counted as used by the reducer, since it last ran
        self._expected = False  # the reducer waits for a backward pass
        self._end()

    def after_forward(self, output: Any, synchronized: bool) -> None:
        if _internals.current_backward() == _hooks.NO_BACKWARD:
            self._end()  # a backward pass that raised did not
        self._expected |= synchronized
        for leaf in _internals.pytree.tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(_hooks.weakly(self._reach_output, synchronized))

    def take_pending(self) -> list[int]:
        pending, self._pending = self._pending, set()
        return [int(i in pending and p.grad is not None) for i, p in enumerate(self.params)]

    def average(self, flags: list[int]) -> None:
        for param, is_pending in zip(self.params, flags, strict=True):
            if is_pending:
                if param.grad is None:
                    param.grad = torch.zeros_like(param)
                dist.all_reduce(param.grad.div_(dist.get_world_size()))

    def _begin(self) -> None:
        if self._backward == _hooks.NO_BACKWARD:
            self._backward = _internals.current_backward()
            _internals.after_backward(self._finish)

    def _finish(self) -> None:
        """The loop may clip or log the gradients next, so they must not wait for the step."""
        model = self._model()
        went_round = bool(self._done) and not self._reducing
        went_round &= self._through_output or not self._put_off
        self._end()
        if not went_round or model is None or dist.get_world_size() == 1:
            return
        if model.require_backward_grad_sync and not _internals.is_joining(model):
            with torch.no_grad():
                self.average(extremes(self.take_pending(), self.device)[1])

    def _end(self) -> None:
        self._backward = _hooks.NO_BACKWARD
        self._through_output = self._reducing = self._put_off = False
        self._done: set[int] = set()

    def _reach_output(self, synchronized: bool, grad: Tensor) -> None:
        self._begin()
        self._through_output |= synchronized
        self._put_off |= not synchronized

    def _accumulate(self, index: int, grads: tuple[Tensor | None]) -> None:
        if self._reducing:
            return
        self._begin()
        # Reentrant checkpointing nests passes, and an inner one cannot see the whole graph.
        can_redirect = self._finds_unused and self._backward == _internals.current_backward()
        if self._expected or (self._through_output and can_redirect):
            self._reducing, self._expected = True, False
            if can_redirect:
                self._redirect()
            self._pending, self._marked = set(), set()
        else:
            self._done.add(index)
            if grads[0] is not None:
                self._pending.add(index)
            if grads[0] is not None or self.params[index].grad is not None:
                self._marked.add(index)

    def _redirect(self) -> None:
        kept = [self._handles[i] for i in self._marked if self.params[i].grad is not None]
        if len(kept) < len(self._marked):
            # The reducer fails on a mark whose gradient has since been set to None. It can only
            # forget all marks, so adding zeros marks the others again.
            _internals.forget_marks(self._reducer)
            torch.autograd.backward(kept, retain_graph=True)
        ahead = [i for i, node in enumerate(self._nodes) if _internals.will_reach(node)]
        self._reducer.prepare_for_backward([self._handles[i] for i in ahead if i not in self._done])
