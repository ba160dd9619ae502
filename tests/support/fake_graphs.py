"""A driver's graphs, for kernels in Triton's interpreter.

As on a GPU, a capture runs nothing and freezes every argument, and the host may read no tensor.
"""

import contextlib
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import GridExecutor


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        call = partial(operator, *arguments, **options or {})
        if operator.is_view or "empty" in operator.__name__:
            return call()
        if torch.Tag.data_dependent_output in operator.tags or not operator._schema.is_mutable:
            raise RuntimeError(f"{operator} is not permitted while capturing")
        self.work.append(call)
        return (options or {}).get("out", arguments[0])

    @contextlib.contextmanager
    def capture(self):
        launch = GridExecutor.__call__

        def record(*arguments, **options):
            self.work.append(partial(launch, *arguments, **options))

        with self, mock.patch.object(GridExecutor, "__call__", record):
            yield

    def replay(self):
        self.replays += 1
        for call in self.work:
            call()


def install(accelerator):
    """Returns a list that gains each graph as it is made."""
    graphs, kind = [], type(accelerator)
    kind.supports_graphs = lambda self: True
    kind.create_graph = lambda self: graphs.append(Graph()) or graphs[-1]
    kind.capture_graph = lambda self, graph: graph.capture()
    return graphs
