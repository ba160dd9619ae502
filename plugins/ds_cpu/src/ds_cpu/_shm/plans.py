"""Each collective as the exchanges that carry it out. Arguments are checked here, at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ds_cpu._shm import arguments, calls
from ds_cpu._shm.arguments import RefusedError, check, check_count, only, reduced_as
from ds_cpu._shm.calls import Exchange, Plan, Terms

Tensors = Sequence[Tensor]

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "PRODUCT": torch.mul,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


@dataclass(frozen=True)
class Planner:
    rank: int
    size: int

    def barrier(self) -> Plan:
        return [Exchange(Terms.of(calls.BARRIER))]

    def all_reduce(self, tensors: Tensors, op: str) -> Plan:
        """Several tensors count as several contributions, and each gets the result."""
        if tensors[0].is_sparse and tensors[0].is_cpu:
            return self._sparse_all_reduce(tensors, op)
        check(tensors, tensors)
        dtype = reduced_as(tensors[0].dtype, op)
        terms = Terms.of(calls.ALL_REDUCE, dtype, tensors[0].nbytes, op)
        if len(tensors) == 1:
            return [Exchange(terms, tensors, tensors)]
        arguments.check_pieces(tensors, tensors[0], len(tensors))

        def exchanges(aliases: Tensors) -> Iterator[Exchange]:
            total = [functools.reduce(_COMBINE[op], [alias.flatten() for alias in aliases])]
            yield Exchange(terms, total, total)
            _copy_to_all(aliases, total[0])

        return exchanges([tensor.data for tensor in tensors])

    def all_reduce_coalesced(self, tensors: Tensors, op: str) -> Plan:
        check(tensors, tensors)
        digest, plan = _digest_of_several(tensors), []
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            length = sum(tensor.nbytes for tensor in alike)
            terms = Terms.of(calls.ALL_REDUCE, reduced_as(dtype, op), length, op, digest=digest)
            plan.append(Exchange(terms, alike, alike))
        return plan

    def reduce(self, tensors: Tensors, op: str, root: int) -> Plan:
        tensor, targets = only(tensors), tensors if root == self.rank else ()
        arguments.check_root(root, self.size)
        check(tensors, targets)
        terms = Terms.of(calls.REDUCE, reduced_as(tensor.dtype, op), tensor.nbytes, op, root)
        return [Exchange(terms, tensors, targets)]

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], op: str) -> Plan:
        """Each output comes from one tensor of equal pieces, or from a tensor for each rank."""
        check_count(inputs, len(outputs), "inputs")
        plan = []
        for output, pieces in zip(outputs, inputs, strict=True):
            check(pieces, [output])
            sent = [piece.nbytes for piece in pieces]
            if len(pieces) == self.size and len(set(sent)) > 1:
                arguments.shared_dtype(pieces)
                arguments.check_pieces([pieces[self.rank]], output, 1)
            else:
                arguments.check_pieces(pieces, output, self.size)
                sent = []
            dtype, length = reduced_as(output.dtype, op), max(sent, default=output.nbytes)
            terms = Terms.of(calls.REDUCE_SCATTER, dtype, length, op)
            plan.append(Exchange(terms, pieces, [output], sent or None))
        if len(plan) == 1 and plan[0].sent is None:
            return plan
        sizes = [(e.terms, *(e.sent or ())) for e in plan]
        return [e._replace(terms=e.terms._replace(digest=hash(tuple(sizes)))) for e in plan]

    def all_gather(self, outputs: Sequence[Tensors], inputs: Tensors) -> Plan:
        """Each input goes to one tensor of equal pieces, or to a tensor for each rank."""
        check_count(outputs, len(inputs), "outputs")
        digest, plan = _digest_of_several(inputs), []
        for pieces, source in zip(outputs, inputs, strict=True):
            check([source], pieces)
            arguments.check_pieces(pieces, source, self.size)
            terms = Terms.of(calls.ALL_GATHER, source.dtype, source.nbytes, digest=digest)
            plan.append(Exchange(terms, [source], pieces))
        return plan

    def all_gather_lists(self, outputs: Sequence[Tensors], inputs: Tensors) -> Plan:
        """Each list of outputs gets all of rank 0's inputs, then all of rank 1's, and so on."""
        count = len(inputs)
        check_count(outputs, count, "lists of outputs")
        for row in outputs:
            check_count(row, count * self.size, "outputs")
        columns = [row[index::count] for row in outputs for index in range(count)]
        return self.all_gather(columns, [*inputs] * count)

    def all_gather_by_rank(self, outputs: Sequence[Tensors], inputs: Tensors) -> Plan:
        """There is a list of outputs for each rank."""
        check_count(outputs, self.size, "lists of outputs")
        for row in outputs:
            check_count(row, len(inputs), "outputs")
        return self.all_gather(list(zip(*outputs, strict=True)), inputs)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, root: int) -> Plan:
        source = only(inputs)
        targets = self._roots_pieces(outputs, source, root)
        check(inputs, targets)
        terms = Terms.of(calls.GATHER, source.dtype, source.nbytes, root=root)
        return [Exchange(terms, inputs, targets)]

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], root: int) -> Plan:
        target = only(outputs)
        sources = self._roots_pieces(inputs, target, root)
        check(sources, outputs)
        terms = Terms.of(calls.SCATTER, target.dtype, target.nbytes, root=root)
        return [Exchange(terms, sources, outputs)]

    def broadcast(self, tensors: Tensors, root: int, index: int) -> Plan:
        """The root's tensor at `index` goes to every tensor of every rank."""
        arguments.check_root(root, self.size)
        if not 0 <= index < len(tensors):
            raise RefusedError(f"cannot broadcast tensor {index} of {len(tensors)}")
        sides = (tensors, ()) if root == self.rank else ((), tensors)
        check(*(sides if len(tensors) == 1 else (tensors, tensors)))
        terms = Terms.of(calls.BROADCAST, tensors[0].dtype, tensors[0].nbytes, root=root)
        if len(tensors) == 1:
            return [Exchange(terms, *sides)]
        arguments.check_pieces(tensors, tensors[0], len(tensors))

        def exchanges(aliases: Tensors) -> Iterator[Exchange]:
            value = aliases[index].clone()
            yield from self.broadcast([value], root, 0)
            _copy_to_all(aliases, value)

        return exchanges([tensor.data for tensor in tensors])

    def all_to_all(self, outputs: Tensors, inputs: Tensors) -> Plan:
        check_count(outputs, self.size, "outputs")
        check_count(inputs, self.size, "inputs")
        check(inputs, outputs)
        return _all_to_all(outputs, inputs, [t.nbytes for t in outputs], [t.nbytes for t in inputs])

    def all_to_all_single(
        self, output: Tensor, source: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
    ) -> Plan:
        check([source], [output])
        received = arguments.split_bytes(output, output_rows, self.size)
        sent = arguments.split_bytes(source, input_rows, self.size)
        return _all_to_all([output], [source], received, sent)

    def _roots_pieces(self, lists: Sequence[Tensors], piece: Tensor, root: int) -> Tensors:
        arguments.check_root(root, self.size)
        if root != self.rank:
            if any(lists):
                raise RefusedError(f"takes a list of tensors only on the root, rank {root}")
            return ()
        check_count(lists, 1, "list of tensors")
        check_count(lists[0], self.size, "tensors")
        arguments.check_pieces(lists[0], piece, self.size)
        return lists[0]

    def _sparse_all_reduce(self, tensors: Tensors, op: str) -> Plan:
        """As for the gradients of sparse embeddings: each rank adds up everyone's entries."""
        first = tensors[0]
        form = (first.layout, first.dtype, first.shape)
        if op != "SUM" or any((t.layout, t.dtype, t.shape) != form for t in tensors):
            raise RefusedError("reduces sparse tensors only with SUM, and all of one shape")

        def gather(mine: Tensor, counts: list[int]) -> Iterator[Exchange]:
            gathered.append(mine.new_empty(sum(counts), *mine.shape[1:]))
            yield from self.all_to_all(gathered[-1].split(counts), [mine] * self.size)

        def exchanges() -> Iterator[Exchange]:
            digest = hash((first.sparse_dim(), *first.shape))
            length = first.numel() * first.element_size() % 2**63
            yield Exchange(Terms.of(calls.SPARSE_ALL_REDUCE, first.dtype, length, digest=digest))
            mine = functools.reduce(torch.add, tensors).coalesce()
            indices = mine.indices().t().contiguous()
            counts = indices.new_empty(self.size)
            yield from self.all_gather([[counts]], [counts.new_tensor(len(indices))])
            for entries in (indices, mine.values()):
                yield from gather(entries, counts.tolist())
            with torch.inference_mode(first.is_inference()), torch.no_grad():
                total = torch.sparse_coo_tensor(
                    gathered[0].t().clone(),
                    gathered[1].clone(),
                    first.shape,
                    check_invariants=False,
                ).coalesce()
                for tensor in tensors:
                    tensor.copy_(total)

        gathered: list[Tensor] = []
        return exchanges()


def _all_to_all(outputs: Tensors, inputs: Tensors, received: list[int], sent: list[int]) -> Plan:
    dtype = arguments.shared_dtype([*inputs, *outputs])
    terms = Terms.of(calls.ALL_TO_ALL, dtype, max(*sent, *received))
    return [Exchange(terms, list(inputs), list(outputs), sent, received)]


def _digest_of_several(tensors: Tensors) -> int:
    return calls.digest_of(tensors) if len(tensors) > 1 else 0


def _copy_to_all(tensors: Tensors, value: Tensor) -> None:
    for tensor in tensors:
        tensor.copy_(value.reshape(tensor.shape))
