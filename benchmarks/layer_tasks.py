"""Small models with something to learn, for layers.py. Each task gives a model and its loss."""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

TEXT = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))


def windows(batch, length):
    """Of the characters of Python's help texts."""
    return TEXT[torch.randint(len(TEXT) - length, (batch, 1)) + torch.arange(length)]


def classification(model, shape, batch):
    """Ten classes, each a fixed pattern under noise."""
    patterns = torch.randn(10, *shape)
    patterns *= 2.5 / patterns[0].norm()

    def loss():
        labels = torch.randint(10, (batch,))
        inputs = patterns[labels] + torch.randn(batch, *shape)
        return cross_entropy(model(inputs.to(next(model.parameters()).dtype)).float(), labels)

    return model, loss


def mlp(width=64, batch=32):
    model = nn.Sequential()
    for index, inputs in enumerate([32, width, width, width]):
        model.add_module(f"fc{index}", nn.Linear(inputs, width))
        model.add_module(f"relu{index}", nn.ReLU())
    model.add_module("head", nn.Linear(width, 10))
    return classification(model, (32,), batch)


def cnn(width=8, batch=8, side=8):
    model = nn.Sequential()
    for index, inputs in enumerate([3, width, width]):
        model.add_module(f"conv{index}", nn.Conv2d(inputs, width, 3, padding=1))
        model.add_module(f"norm{index}", nn.BatchNorm2d(width))
        model.add_module(f"relu{index}", nn.ReLU(inplace=True))
    model.add_module("flatten", nn.Flatten())
    model.add_module("head", nn.Linear(width * side * side, 10))
    return classification(model, (3, side, side), batch)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.norm2, self.up = nn.LayerNorm(width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm2(x)).relu())


class Gpt(nn.Module):
    """With a head that is tied to the embedding."""

    def __init__(self, width, depth, length):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Embedding(length, width)
        self.h = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128, bias=False)
        self.head.weight = self.tokens.weight
        for weight in (parameter for parameter in self.parameters() if parameter.dim() == 2):
            nn.init.normal_(weight, std=0.02)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        for block in self.h:
            x = block(x)
        return self.head(self.norm(x))


def transformer(width=32, depth=2, batch=8, length=24):
    model = Gpt(width, depth, length)

    def loss():
        ids = windows(batch, length + 1)
        return cross_entropy(model(ids[:, :-1]).float().flatten(0, 1), ids[:, 1:].flatten())

    return model, loss
