import pickle

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from thinc.api import Adam, Optimizer

from tests.conformance.device import ON_GPU, on
from tests.reference import close, random
from thinc_shims import ShimError
from thinc_shims.optimizers.step import Update, step

RULES = [
    (0.0, 0.0, False),
    (0.9, 0.0, False),
    (0.9, 0.999, False),
    (0.5, 0.9, True),
    (0.9, 0.999, True),
]


@settings(max_examples=80)
@given(
    shapes=st.lists(
        st.sampled_from([(1,), (7,), (3, 5), (2, 3, 4), (130, 257)]), min_size=1, max_size=3
    ),
    rule=st.sampled_from(RULES),
    rates=st.lists(st.floats(1e-4, 0.1), min_size=1, max_size=4),
    options=st.fixed_dictionaries(
        {
            "L2": st.sampled_from([0.0, 0.1]),
            "L2_is_weight_decay": st.booleans(),
            "grad_clip": st.sampled_from([0.0, 0.5, 1000.0]),
            "use_averages": st.booleans(),
            "eps": st.sampled_from([1e-8, 1e-3]),
        }
    ),
    in_place=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_the_fused_step_is_thincs_step(shapes, rule, rates, options, in_place, seed):
    options |= dict(zip(["beta1", "beta2", "use_radam"], rule, strict=True))
    ours, theirs = Optimizer(rates, **options), Optimizer(rates, **options)
    generator = numpy.random.default_rng(seed)
    weights = {(0, str(index)): random(*shape, seed=index) for index, shape in enumerate(shapes)}
    expected = {key: array.copy() for key, array in weights.items()}
    xp = pytest.importorskip("cupy") if ON_GPU else numpy
    weights = on(xp, weights)
    for _ in range(9):
        updates = []
        for index, (key, array) in enumerate(weights.items()):
            if index and generator.random() < 0.3:  # So that the counts of the tensors part.
                continue
            gradient = generator.normal(size=array.shape).astype("f")
            updates.append(Update(key, array, on(xp, gradient), array if in_place else array * 0))
            expected[key], _ = theirs(key, expected[key], gradient.copy())
        assert step(ours, updates) == []
        weights.update((update.key, update.result) for update in updates)
        ours.step_schedules()
        theirs.step_schedules()
    assert ours.nr_update == theirs.nr_update
    for mine, reference in [
        (weights, expected),
        (ours.mom1, theirs.mom1),
        (ours.mom2, theirs.mom2),
        (ours.averages or {}, theirs.averages or {}),
    ]:
        assert mine.keys() == reference.keys()
        for key in mine:
            close(on(numpy, mine[key]), reference[key])


def update(array, name="W"):
    return Update((0, name), array, numpy.ones_like(array), array)


def test_moments_lie_in_one_buffer():
    optimizer = Adam()
    step(optimizer, [update(random(3), "a"), update(random(20), "b")])
    first, second = optimizer.mom1.values()
    assert first.base is second.base is not None


def test_fused_and_plain_steps_alternate_on_one_state():
    ours, theirs, weights, expected = Adam(0.1), Adam(0.1), random(5), random(5)
    for count in range(4):
        theirs((0, "W"), expected, numpy.ones(5, "f"))
        if count % 2:
            ours((0, "W"), weights, numpy.ones(5, "f"))
        else:
            step(ours, [update(weights)])
        ours = pickle.loads(pickle.dumps(ours))
    close(weights, expected, 1e-6)


def test_state_of_another_size_is_refused_before_anything_moves():
    optimizer, other = Adam(), random(4)
    step(optimizer, [update(random(3))])
    with pytest.raises(ShimError, match="new optimizer"):
        step(optimizer, [update(other, "other"), update(random(5))])
    assert (other == random(4)).all()


def test_a_huge_finite_gradient_is_clipped():
    weights = numpy.zeros(4, "f")
    step(Adam(0.1), [Update((0, "W"), weights, numpy.full(4, 1e30, "f"), weights)])
    close(weights, numpy.full(4, -0.1))
