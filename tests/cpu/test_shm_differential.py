"""Seeded runs over the whole torch.distributed API, with gloo as the oracle.

gloo always gets contiguous tensors, because it is wrong on some others. Values are small whole
numbers, so that the order in which ranks are added cannot matter.
"""

import random
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

from support.collectives import without_gloo
from support.ranks import run_ranks

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]
ORDER_OPS = [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT]
BIT_OPS = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
LONG = timedelta(seconds=50)


class Turn:
    """One call's choices. They follow from the seed alone, so both backends make the same."""

    def __init__(self, seed, group, untidy):
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.shared = shared = random.Random(seed)
        self.own, self.untidy = random.Random(f"{seed} {self.rank}"), untidy
        self.values = torch.Generator().manual_seed(seed * 100 + self.rank)
        self.dtype = shared.choice(FLOATS + INTEGERS)
        self.op = shared.choice(ORDER_OPS + BIT_OPS * (self.dtype in INTEGERS))
        self.root = shared.randrange(self.size)
        self.is_root = self.root == self.rank
        self.count = self.length()
        self.options = {"group": group, "async_op": self.own.random() < 0.5}

    def length(self):
        if self.shared.random() < 0.15:
            return int(2 ** self.shared.uniform(10, 18))
        return self.shared.choice([0, 1, 2, 3, 8, 100])

    def tensor(self, count=None):
        count = self.count if count is None else count
        values = torch.randint(0, 4, (count,), generator=self.values).to(self.dtype)
        layout = self.own.choice(["plain", "plain", "strided", "offset", "parameter"])
        if not self.untidy or layout == "plain":
            return values
        if layout == "parameter":
            return torch.nn.Parameter(values, requires_grad=self.dtype in FLOATS)
        room = values.new_zeros(2 * count + 3)
        return (room[3:][::2] if layout == "strided" else room[3 : 3 + count]).copy_(values)

    def tensors(self, counts=None):
        return [self.tensor(count) for count in counts or [self.count] * self.size]

    def lengths(self, number):
        return [self.length() for _ in range(number)]


# Each returns the Work, if there is one, and the tensors or objects to compare.


def all_reduce(t):
    return dist.all_reduce(x := t.tensor(), t.op, **t.options), x


def average(t):
    t.dtype = t.shared.choice([torch.float32, torch.float64, torch.complex64])
    return dist.all_reduce(x := t.tensor().detach(), ReduceOp.AVG, **t.options), x


def all_reduce_of_several(t):
    return t.group.allreduce(xs := t.tensors([t.count] * 2), ReduceOp.SUM, LONG), xs


def all_reduce_coalesced(t):
    xs = t.tensors(t.lengths(3))
    return dist.all_reduce_coalesced([*xs, xs[0]], t.op, **t.options), xs


def sparse_all_reduce(t):
    x = (torch.randint(0, 5, (7, 3), generator=t.values) // 4.0).to_sparse(t.shared.choice([1, 2]))
    return dist.all_reduce(x, **t.options), x


def reduce(t):
    work = dist.reduce(x := t.tensor(), group_dst=t.root, op=t.op, **t.options)
    return work, x if t.is_root else None  # gloo leaves partial sums on the others


def reduce_by_method(t):
    return t.group.reduce(x := t.tensor(), t.root, t.op, LONG), x if t.is_root else None


def broadcast(t):
    t.dtype = t.shared.choice([t.dtype, torch.bool])
    return dist.broadcast(x := t.tensor(), group_src=t.root, **t.options), x


def broadcast_of_several(t):
    options = dist.BroadcastOptions()
    options.rootRank, options.rootTensor = t.root, t.shared.randrange(2)
    return t.group.broadcast(xs := t.tensors([t.count] * 2), options), xs


def all_gather(t):
    return dist.all_gather(xs := t.tensors(), t.tensor(), **t.options), xs


def all_gather_of_several(t):
    rows = [t.tensors([t.count] * 2 * t.size) for _ in range(2)]
    return t.group.allgather(rows, t.tensors([t.count] * 2)), rows


def all_gather_into_tensor(t):
    whole = t.tensor(t.count * t.size).detach()
    at = t.own.choice([None, t.rank * t.count, t.own.randint(0, t.count * (t.size - 1))])
    piece = t.tensor() if at is None else whole[at : at + t.count]
    return dist.all_gather_into_tensor(
        whole, piece if t.untidy else piece.clone(), **t.options
    ), whole


def all_gather_coalesced(t):
    lengths = [length + 1 for length in t.lengths(2)]
    rows = [t.tensors(lengths) for _ in range(t.size)]
    return dist.all_gather_coalesced(rows, t.tensors(lengths), **t.options), rows


def gather(t):
    source, xs = t.tensor(), t.tensors() if t.is_root else None
    return dist.gather(source, xs, group_dst=t.root, **t.options), xs


def scatter(t):
    x, sources = t.tensor(), t.tensors() if t.is_root else None
    return dist.scatter(x, sources, group_src=t.root, **t.options), x


def reduce_scatter(t):
    lengths = t.shared.choice([t.lengths(t.size), [t.count] * t.size])
    x = t.tensor(lengths[t.rank])
    return dist.reduce_scatter(x, t.tensors(lengths), t.op, **t.options), x


def reduce_scatter_tensor(t):
    whole = t.tensor(t.count * t.size).detach()
    at = t.own.choice([None, t.rank * t.count, t.own.randint(0, t.count * (t.size - 1))])
    x = t.tensor() if at is None else whole[at : at + t.count]
    x = x if t.untidy else x.clone()
    return dist.reduce_scatter_tensor(x, whole, t.op, **t.options), x


def all_to_all(t):
    return dist.all_to_all(xs := t.tensors(), t.tensors(), **t.options), xs


def all_to_all_single(t):
    source = t.tensor(t.count * t.size)
    x = source if t.own.random() < 0.3 and t.untidy else source.detach().clone()
    return dist.all_to_all_single(x, source, **t.options), x


def all_to_all_uneven(t):
    rows = [t.lengths(t.size) for _ in range(t.size)]
    sent, received = rows[t.rank], [row[t.rank] for row in rows]
    source, x = (t.tensor(2 * sum(sizes)).detach().view(-1, 2) for sizes in (sent, received))
    return dist.all_to_all_single(x, source, received, sent, **t.options), x


def coalescing(t):
    lengths, kind = t.lengths(2), t.shared.randrange(3)
    pieces, wholes = t.tensors(lengths), t.tensors([length * t.size for length in lengths])
    with dist._coalescing_manager(t.group):
        for piece, whole in zip(pieces, wholes, strict=True):
            if kind == 0:
                dist.all_reduce(piece, t.op, t.group)
            elif kind == 1:
                dist.all_gather_into_tensor(whole, piece, t.group)
            else:
                dist.reduce_scatter_tensor(piece, whole, t.op, t.group)
    return None, [pieces, wholes]


def functional_collectives(t):
    x = t.tensor((t.count + 1) * t.size).detach().contiguous()
    results = [
        functional.all_reduce(x, "max", t.group),
        functional.all_gather_tensor(x, 0, t.group),
        functional.reduce_scatter_tensor(x, "sum", 0, t.group),
        functional.all_to_all_single(x, None, None, t.group),
        functional.broadcast(x, t.root, t.group),
    ]
    return None, [result + 0 for result in results]


def objects(t):
    mine, everyone = {"rank": "x" * t.own.randrange(50)}, [None] * t.size
    gathered, told, given = [None] * t.size if t.is_root else None, [mine, t.rank], [None]
    dist.all_gather_object(everyone, mine, t.group)
    dist.gather_object(mine, gathered, group_dst=t.root, group=t.group)
    dist.broadcast_object_list(told, group_src=t.root, group=t.group)
    dist.scatter_object_list(given, everyone[::-1], group_src=t.root, group=t.group)
    return None, repr([everyone, gathered, told, given])


def barrier(t):
    return dist.barrier(**t.options), None


def ring(t):
    source, x = t.tensor().detach().contiguous(), t.tensor().detach().contiguous()
    if t.size > 1:
        send = dist.P2POp(dist.isend, source, group=t.group, group_peer=(t.rank + 1) % t.size)
        receive = dist.P2POp(dist.irecv, x, group=t.group, group_peer=(t.rank - 1) % t.size)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
    return None, x


CALLS = [
    *(all_reduce, average, all_reduce_of_several, all_reduce_coalesced, sparse_all_reduce),
    *(reduce, reduce_by_method, broadcast, broadcast_of_several, gather, scatter),
    *(all_gather, all_gather_of_several, all_gather_into_tensor, all_gather_coalesced),
    *(reduce_scatter, reduce_scatter_tensor, all_to_all, all_to_all_single, all_to_all_uneven),
    *(coalescing, functional_collectives, objects, barrier, ring),
]


def comparable(result):
    if isinstance(result, list):
        return [comparable(each) for each in result]
    return result.detach().to_dense() if isinstance(result, torch.Tensor) else result


def oracles_result(seed, call, gloo):
    work, expected = call(Turn(seed, gloo, untidy=False))
    if work:
        work.wait()
    return comparable(expected)


def compare(rank, seeds):
    warnings.simplefilter("ignore", FutureWarning)  # the deprecated calls are part of the API too
    gloo, pace, pending = dist.new_group(backend="gloo"), random.Random(rank), []
    # gloo's turns come first, so that ours follow each other closely and some queue up.
    expected = {seed: oracles_result(seed, CALLS[seed % len(CALLS)], gloo) for seed in seeds}
    order = random.Random(0).sample([*seeds] * 2, 2 * len(seeds))  # a repeat takes the shortcut
    for number, seed in enumerate(order, start=1):
        if pace.random() < 0.1:
            time.sleep(0.002)
        call = CALLS[seed % len(CALLS)]
        ours = call if call is ring else without_gloo(call)
        pending.append((seed, call, *ours(Turn(seed, dist.group.WORLD, untidy=True))))
        while pending and (pace.random() < 0.6 or number == len(order)):
            seed, call, work, result = pending.pop(0)
            if work:
                by_future = isinstance(work, dist.Work) and pace.random() < 0.3
                (work.get_future() if by_future else work).wait()
            if isinstance(result, str) or result is None:
                assert result == expected[seed], f"{call.__name__}, seed {seed}"
            else:
                torch.testing.assert_close(
                    comparable(result),
                    expected[seed],
                    msg=lambda text, at=(call.__name__, seed): f"{at}: {text}",
                    **({} if call is average else {"rtol": 0, "atol": 0}),
                )
    return len(order)


@pytest.mark.parametrize(
    ("hosts", "turns"), [(1, 4), (2, 16), (3, 10), ([[0, 2], [1]], 5)], ids=str
)
def test_every_call_gives_what_gloo_gives(hosts, turns):
    seeds = range(turns * len(CALLS))
    assert set(run_ranks(compare, hosts, seeds)) == {2 * len(seeds)}


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("hosts", [2, 3, 5, [[0, 3], [1, 2]], [[0], [1]]], ids=str)
def test_many_more_seeds(hosts):
    seeds = range(1000, 1000 + 60 * len(CALLS))
    assert set(run_ranks(compare, hosts, seeds, limit=800)) == {2 * len(seeds)}
