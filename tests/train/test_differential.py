"""Random sequences of what loops do, at every stage on 2 ranks, against one plain process."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ds_train
from support.models import gathered, whole
from support.pretrained import WORDS, tiny_llama
from support.ranks import run_ranks

RANKS, LENGTH = 2, 24
# A large eps makes Adam sensitive to the gradients' scale, and calm where they are near zero.
SETTINGS = {"lr": 0.02, "weight_decay": 0.1, "eps": 1e-2}


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(5, 7)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(2))
        self.heads = nn.ModuleList(nn.Linear(7, 3) for _ in range(2))
        self.spare = nn.Linear(3, 3)

    def forward(self, x):
        x = self.blocks[0](self.stem(x))
        x = checkpoint(self.blocks[1], x, use_reentrant=False)
        return [head(x) for head in self.heads]


class Loop:
    """One program. The oracle takes both ranks' batches in turn, and a rank takes its own."""

    def __init__(self, kind, model, optimizer, ranks, folder):
        self.kind, self.model, self.optimizer = kind, model, optimizer
        self.ranks, self.folder, self.is_oracle = ranks, folder, len(ranks) > 1
        self.module = getattr(model, "module", model)
        self.saved, self.seen = None, []

    def loss(self, seed, rank):
        generator = torch.Generator().manual_seed(seed + rank)
        if self.kind == "llama":
            tokens = torch.randint(3, WORDS, (2, 4 + rank), generator=generator)
            return self.model(tokens, labels=tokens).loss
        x = torch.randn(3 + rank, 5, generator=generator).to(self.module.stem.bias.dtype)
        outputs = self.model(x)
        heads = [[0], [1], [0, 1]][random.Random(seed + rank).randrange(3)]
        return sum((outputs[head] - 1).square().mean() for head in heads)

    def mean_loss(self, seed):
        return sum(self.loss(seed, rank) for rank in self.ranks) / len(self.ranks)

    def weight_penalty(self):
        return 0.01 * sum(_full(p).square().sum() for p in self.module.parameters())

    def pick(self, seed):
        return random.Random(seed).choice(list(self.module.parameters()))

    def backward(self, seed):
        self.mean_loss(seed).backward()

    def step(self, seed):
        self.backward(seed)
        self.optimizer.step()

    def accumulate(self, seed):
        with contextlib.nullcontext() if self.is_oracle else self.model.no_sync():
            self.backward(seed)
        if seed % 3 == 0:  # the loop gives up on that batch
            self.optimizer.zero_grad()
        self.step(seed + 7)

    def step_with_closure(self, seed):
        self.optimizer.step(lambda: (self.optimizer.zero_grad(), self.backward(seed)))

    def zero_between_forward_and_backward(self, seed):
        loss = self.mean_loss(seed)
        self.model.zero_grad()
        loss.backward()

    def two_forwards_then_two_backwards(self, seed):
        for loss in [self.mean_loss(seed), self.mean_loss(seed + 7)]:
            loss.backward()

    def penalty_in_the_loss(self, seed):
        first = self.weight_penalty() if seed % 2 else 0
        (self.mean_loss(seed) + (first if seed % 2 else self.weight_penalty())).backward()

    def penalty_alone(self, seed):
        self.weight_penalty().backward()

    def evaluate(self, seed):
        mode = [torch.no_grad, torch.inference_mode, torch.enable_grad][seed % 3]
        self.model.eval()
        with mode():
            self.seen.append({rank: self.loss(seed, rank).item() for rank in self.ranks})
        self.model.train()

    def generate(self, seed):
        if self.kind == "llama":
            for rank in self.ranks:
                ask = {"max_new_tokens": 3, "output_scores": True, "return_dict_in_generate": True}
                scores = self.model.generate(torch.tensor([[5, 6 + rank]]), **ask).scores
                self.seen.append({rank: scores[0].max().item()})

    def edit(self, seed):
        if seed % 2:
            self.pick(seed).data *= 0.9
        else:
            with torch.no_grad():
                self.pick(seed).add_(0.05)

    def freeze(self, seed):
        params = list(self.module.parameters())
        for index, param in enumerate(params):
            is_last = index >= len(params) - (1 if self.kind == "llama" else 6)
            param.requires_grad_(is_last or random.Random(seed + index).random() < 0.6)

    def clip(self, seed):
        self.backward(seed)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.seen.append(dict.fromkeys(self.ranks, whole(norm).item()))

    def zero(self, seed):
        (self.model if seed % 2 else self.optimizer).zero_grad(set_to_none=seed % 4 < 2)

    def save(self, seed):
        self.saved = self.is_oracle and copy.deepcopy(
            (self.module.state_dict(), self.optimizer.state_dict())
        )
        if not self.is_oracle:
            ds_train.save_checkpoint(self.folder, self.model, self.optimizer)

    def load(self, seed):
        if self.saved:
            self.module.load_state_dict(self.saved[0])
            self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))
        elif self.saved is not None:
            ds_train.load_checkpoint(self.folder, self.model, self.optimizer)


ACTIONS = [
    *[Loop.step] * 4,
    *[Loop.zero] * 4,
    *[Loop.evaluate] * 2,
    *(Loop.backward, Loop.accumulate, Loop.step_with_closure, Loop.clip),
    *(Loop.zero_between_forward_and_backward, Loop.two_forwards_then_two_backwards),
    *(Loop.penalty_in_the_loss, Loop.penalty_alone),
    *(Loop.generate, Loop.edit, Loop.freeze, Loop.save, Loop.load),
]


def _full(param):
    return param.full_tensor() if hasattr(param, "full_tensor") else param


def compare(rank, kind, seed, stage, folder):
    torch.manual_seed(seed)
    plain = tiny_llama(seed) if kind == "llama" else TwoHeads()
    kind_of_optimizer = [None, torch.optim.AdamW][seed % 2]
    pair = ds_train.prepare(copy.deepcopy(plain), stage, optimizer=kind_of_optimizer, **SETTINGS)
    ours = Loop(kind, *pair, [rank], folder)
    real = list(ours.model.parameters())
    optimizer = torch.optim.AdamW(plain.double().parameters(), **SETTINGS)
    oracle = Loop(kind, plain, optimizer, range(RANKS), None)
    chance, history = random.Random(seed), []
    for action in chance.choices(ACTIONS, k=LENGTH):
        history.append(f"{action.__name__}({(number := chance.randrange(10**6))})")
        where = f"{kind}, seed {seed}, stage {stage}, after {', '.join(history)}"
        for loop in (oracle, ours):
            loop.seen.clear()
            try:
                action(loop, number)
            except Exception as error:
                error.add_note(where)
                raise
        assert all(a is b for a, b in zip(ours.model.parameters(), real, strict=True)), where
        expected = [values[rank] for values in oracle.seen if rank in values]
        assert [values[rank] for values in ours.seen] == pytest.approx(expected, rel=1e-3), where
        for pick in (lambda param: param, lambda param: param.grad):
            actual, expected = gathered(ours.model, pick), gathered(plain, pick)
            for name, tensor in expected.items():
                assert (actual[name] is None) == (tensor is None), f"{name}: {where}"
                if tensor is not None:
                    error = (actual[name] - tensor).norm()
                    assert error <= 1e-3 * tensor.norm() + 1e-6, f"{name}: {where}"
    return len(history)


def compare_all(rank, cases, folder):
    return sum(compare(rank, *case, stage, folder) for case in cases for stage in range(4))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP cannot fill gaps")
@pytest.mark.parametrize(
    "lot", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in range(1, 18))]
)
def test_random_loops(tmp_path, lot):
    cases = [("heads" if seed % 5 else "llama", seed) for seed in range(5 * lot, 5 * lot + 5)]
    done = run_ranks(compare_all, RANKS, cases, tmp_path)
    assert done == [4 * LENGTH * len(cases)] * RANKS
