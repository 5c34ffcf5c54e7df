"""Several threads use one wrapped model."""

import threading
from concurrent.futures import ThreadPoolExecutor

from thinc.api import SGD

from tests.reference import close, random, same, train
from thinc_shims import fix_random_seed

from .device import parameters, wrap
from .models import X


def together(*actions):
    barrier = threading.Barrier(len(actions))

    def start(action):
        barrier.wait()
        return action()

    with ThreadPoolExecutor(len(actions)) as pool:
        return list(pool.map(start, actions))


def test_first_calls_from_several_threads_build_once(kit):
    for _ in range(1 if kit.COMPILES else 10):
        model = wrap(kit.lazy() or kit.Net())
        outputs = together(*[lambda model=model: model.predict(X)] * 4)
        for Y in outputs:
            close(Y, model.predict(X), 1e-6)


def test_predictions_beside_training_have_no_dropout_and_leave_no_trace(kit):
    fix_random_seed(0)
    model = wrap(kit.Net(width=64, rate=0.5)).initialize(X)
    alone, done = model.copy(), threading.Event()
    twice = random(1, 4).repeat(2, axis=0)  # Only dropout can tell these rows apart.

    def serve():
        outputs = [model.predict(twice)]
        while not done.is_set():
            outputs.append(model.predict(twice))
        return outputs

    def learn():
        try:
            train(model, SGD(0.0), 30, X)
        finally:
            done.set()

    for Y in [Y for outputs in together(serve, serve, learn)[:2] for Y in outputs]:
        close(Y[0], Y[1], 1e-6)
    train(alone, SGD(0.0), 30, X)
    assert same(parameters(model), parameters(alone))
    close(kit.statistics(model.shims[0].module), kit.statistics(alone.shims[0].module), 1e-6)
