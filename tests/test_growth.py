"""The work of each public operation is linear in the number of tensors. Calls are counted."""

import collections
import sys

import pytest

from benchmarks import growth
from thinc_shims.shims.weights import Weights

# One call of this looks at every tensor, in loops that make no further calls.
WALK = Weights.refresh.__code__


def calls(run):
    counts = collections.Counter()
    sys.setprofile(lambda frame, event, _: counts.update([(event, frame.f_code is WALK)]))
    try:
        run()
    finally:
        sys.setprofile(None)
    return counts.total(), counts["call", True]


@pytest.mark.parametrize("name", ["PyTorch", "PyTorch, 2 tensors a wrapper"])
def test_ten_times_the_tensors_take_ten_times_the_calls(name, tmp_path):
    found = []
    for size in (6, 60):
        model = growth.MODELS[name](size)
        found.append({})
        for operation, run in growth.operations(model, tmp_path).items():
            run()
            _pending = model.begin_update(growth.X)
            total, walks = calls(run)
            found[-1][operation] = total, walks / sum(len(node.shims) for node in model.walk())
    for operation, (total, walks) in found[1].items():
        assert total <= 11 * found[0][operation][0], operation
        assert walks <= found[0][operation][1], operation
