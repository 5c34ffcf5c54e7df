"""What each rank does in the test on a GPU. The argument is the backend."""

import sys
import zlib

import cupy
import thinc.api as thinc
import torch

import thinc_shims as ts
from tests.reference import close, random


def make(norm):
    ts.fix_random_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), norm(4))
    return thinc.chain(ts.wrap(net), thinc.Linear(3, 4).initialize())


def train(model, rank, size):
    sgd = thinc.SGD(0.1)
    for seed in range(5):
        Y, backprop = model.begin_update(cupy.asarray(random(8, 4, seed=seed)[rank::size]))
        backprop((Y - 1) / len(Y))
        model.finish_update(sgd)
    return model


thinc.require_gpu(0)
if sys.argv[1] == "gloo":  # NCCL refuses two ranks on one GPU.
    torch.distributed.init_process_group("gloo")
model = ts.DataParallel(make(torch.nn.LayerNorm))
assert sys.argv[1] in torch.distributed.get_backend_config()
found = ts.parameters(train(model, model.rank, model.world_size))
for path, expected in ts.parameters(train(make(torch.nn.LayerNorm), 0, 1)).items():
    close(found[path].get(), expected.get(), 1e-5)
model = train(ts.DataParallel(make(torch.nn.BatchNorm1d)), model.rank, model.world_size)
print("saved", zlib.crc32(model.to_bytes()))
