import sys

import torch
from torch import nn

from thinc_shims import register

SURVIVES_FORK = True
COMPILES = False

sigmoid, tanh, total = torch.sigmoid, torch.tanh, torch.sum


def take(table, ids):
    return nn.functional.embedding(ids, table)


def where(mask, X):
    return torch.where(mask, X, 0.0)


class Custom(nn.Module):
    def __init__(self, function, dtype="float32", **weights):
        super().__init__()
        self.function = function
        for name, value in weights.items():
            if not isinstance(value, nn.Parameter):
                value = nn.Parameter(torch.tensor(value).to(getattr(torch, dtype)))
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(sys.modules[__name__], self, *args, **kwargs)


custom = Custom
variable = getattr


def weight(module, name):
    return getattr(module, name).detach().double().cpu().numpy()


def assign(module, name, array):
    value = torch.tensor(array, device=getattr(module, name).device)
    module.load_state_dict({name: value}, strict=False, assign=True)
    module.zero_grad()


def freeze(module, name):
    getattr(module, name).requires_grad_(False)


def dense(layers):
    modules = []
    for W, b in layers:
        linear = nn.Linear(W.shape[1], W.shape[0])
        linear.load_state_dict({"weight": torch.tensor(W), "bias": torch.tensor(b)})
        modules += [linear, nn.ReLU()]
    return nn.Sequential(*modules[:-1])


class Unregistered(nn.Module):
    def __init__(self, width=6, rate=0.0, squash=False):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.norm = nn.BatchNorm1d(width)
        self.dropout = nn.Dropout(rate)
        self.last = nn.Linear(width, 3)
        self.squash = squash

    def forward(self, X):
        hidden = self.dropout(self.norm(self.first(X)))
        return self.last(torch.tanh(hidden) if self.squash else hidden)


@register("tests.torch_net.v1")
class Net(Unregistered):
    pass


def lazy():
    net = Unregistered()
    net.first, net.norm = nn.LazyLinear(6), nn.LazyBatchNorm1d()
    return net


def statistics(net):
    return net.norm.running_mean.cpu().numpy().copy()


def hold_statistics(net):
    net.norm.eval()


def embedding(table):
    return nn.Embedding.from_pretrained(torch.tensor(table), freeze=False, sparse=True)


class Recurrent(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.last = nn.Linear(4, width)

    def forward(self, padded, mask):
        return self.last(self.attention(padded, padded, padded, key_padding_mask=~mask)[0])
