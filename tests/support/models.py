"""A small model with everything that trips up a sharding engine."""

import torch
from torch import nn

VOCABULARY, WIDTH = 13, 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 17), nn.Linear(17, WIDTH)
        self.gate = nn.Linear(WIDTH, 1)  # one row, so most ranks' shards are empty
        self.unused = nn.Linear(3, 3)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()) * self.gate(x).sigmoid()


class Awkward(nn.Module):
    """Tied, frozen and unused parameters, a buffer, and sizes that no world size divides."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.rare = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks[0].up.requires_grad_(False)
        self.register_buffer("offset", torch.randn(WIDTH))

    def forward(self, tokens):
        x = self.embedding(tokens) * 0.3 + self.offset
        for block in self.blocks:
            x = block(x)
        if (tokens == 0).any():  # so only some ranks, in only some steps, use it
            x = x + self.rare(x) * (tokens == 0).unsqueeze(-1)
        return self.head(x)


def groups_of(model):
    trained = [param for param in model.parameters() if param.requires_grad]
    return [
        {"params": [param for param in trained if param.ndim > 1]},
        {"params": [param for param in trained if param.ndim == 1], "weight_decay": 0.0},
    ]


def batch(step):
    tokens = torch.randint(1, VOCABULARY, (24, 6), generator=torch.Generator().manual_seed(step))
    if step % 2 == 0:
        users = 1 if torch.__version__ >= "2.13" else None  # older FSDP needs all ranks to agree
        tokens[:users, 0] = 0
    return tokens


def loss_of(model, tokens):
    tokens = tokens.to(next(model.parameters()).device)
    logits = model(tokens[:, :-1]).flatten(0, 1)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return nn.functional.cross_entropy(wide, tokens[:, 1:].flatten())


def whole(tensor):
    if tensor is None:
        return None
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).to("cpu", copy=True)


def gathered(model, pick=lambda param: param):
    named = getattr(model, "module", model).named_parameters()
    return {name: whole(pick(param)) for name, param in named}
