"""The models of the torch kit, exported in training mode, saved and loaded again."""

import io

import torch

from thinc_shims import register

from . import torch_kit as plain

SURVIVES_FORK = True
COMPILES = False

# Exporting is slow, so only the core of the suite runs.
MARKERS = ("core", "empty_batch")


def exported(module, *example, dynamic=({0: torch.export.Dim.DYNAMIC},)):
    example = example or (torch.ones(5, 4),)
    stream = io.BytesIO()
    torch.export.save(torch.export.export(module, example, dynamic_shapes=dynamic), stream)
    stream.seek(0)
    return torch.export.load(stream)


class Custom(plain.Custom):
    def forward(self, X):
        return super().forward(X)


def custom(function, **weights):
    return exported(Custom(function, **weights))


def weight(program, name):
    return program.state_dict[name].detach().double().numpy()


def assign(program, name, array):
    program.state_dict[name] = torch.nn.Parameter(torch.tensor(array))


def dense(pairs):
    return exported(plain.dense(pairs))


def Unregistered(width=6, rate=0.0, squash=False):
    return exported(plain.Unregistered(width, rate, squash))


Net = register("tests.exported_net.v1")(Unregistered)


def lazy():
    return None


def statistics(program):
    return program.state_dict["norm.running_mean"].numpy().copy()
