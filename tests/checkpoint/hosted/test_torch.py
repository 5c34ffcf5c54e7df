import functools
from pathlib import Path

import numpy
import pytest
import torch
from thinc.api import Adam, Dropout, Linear, chain
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import thinc_shims as ts
from tests.reference import in_new_process
from thinc_shims.storage import container

from .runs import DATA, batch, check_refused, check_resumes, guest

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GOLDEN = Path(__file__).with_name("optimizers1.h5")


class Own(lr.LRScheduler):
    def __init__(self, optimizer):
        self.function, self.after = lambda step: 0.9**step, lr.ExponentialLR(optimizer, 0.9)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.function(self.last_epoch) for rate in self.base_lrs]


SCHEDULERS = {
    "lambda": lambda x: lr.LambdaLR(x, [lambda n: 0.9**n, functools.partial(pow, 0.8)]),
    "sequential": lambda x: lr.SequentialLR(
        x, [lr.LinearLR(x, 0.1, total_iters=4), lr.CosineAnnealingLR(x, 9)], [4]
    ),
    "one cycle": lambda x: lr.OneCycleLR(x, 0.1, total_steps=12),
    "plateau": lambda x: lr.ReduceLROnPlateau(x, "max", patience=1),
    "milestones": lambda x: lr.MultiStepLR(x, [2, 5]),
    "cyclic": lambda x: lr.CyclicLR(x, 0.01, 0.1, 2),
    "own": Own,
}


def make(seed, cls=optim.AdamW, scheduler="one cycle", width=4, order=("net", "model")):
    model = guest(seed)
    net = nn.Sequential(
        ts.as_torch(model), nn.Linear(4, width), nn.Dropout(0.1), nn.Linear(width, 4)
    )
    groups = [{"params": net[0].parameters(), "lr": 0.01}, {"params": net[1:].parameters()}]
    optimizer, models = cls(groups, lr=0.03), {"net": net, "model": model}
    return ts.Checkpoint(
        **{name: models[name] for name in order},
        scheduler=SCHEDULERS[scheduler](optimizer),
        optimizer=optimizer,
        scaler=torch.amp.GradScaler("cpu", growth_interval=2),
    )


def step(run):
    X = torch.tensor(batch())
    run.optimizer.zero_grad()
    run.scaler.scale(loss := (run.net(X) - X).square().mean()).backward()
    run.scaler.step(run.optimizer)
    run.scaler.update()
    run.scheduler.step(*[loss.item()] * isinstance(run.scheduler, lr.ReduceLROnPlateau))
    return loss.item() + run.scaler.get_scale()


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_schedulers_resume_exactly(scheduler, file):
    check_resumes(functools.partial(make, scheduler=scheduler), step, file)


@pytest.mark.parametrize(
    "cls", [functools.partial(optim.SGD, momentum=0.9), optim.NAdam, optim.Adagrad, optim.Adafactor]
)
def test_optimizers_resume_exactly(cls, file):
    check_resumes(functools.partial(make, cls=cls, scheduler="lambda"), step, file)


def test_the_thinc_model_may_come_first_or_last_or_not_at_all(file):
    orders = [("net", "model"), ("model", "net"), ("net",)]
    for first in orders:
        step(run := make(0, order=first))
        run.save(file)
        expected = step(run)
        for second in orders[:2] if len(first) == 2 else orders:
            (fresh := make(1, order=second)).restore(file)
            assert step(fresh) == expected


def test_the_thinc_model_alone_stands_for_its_host(file):
    nets = {}

    def make(seed):
        hosted = ts.as_torch(model := guest(seed))
        run = ts.Checkpoint(model=model, optimizer=optim.LBFGS(hosted.parameters(), 0.1, 2))
        nets[run] = hosted
        return run

    def step(run):
        def closure():
            run.optimizer.zero_grad()
            (loss := nets[run](torch.tensor(batch())).square().mean()).backward()
            return loss

        return run.optimizer.step(closure).item()

    check_resumes(make, step, file)


@pytest.mark.slow
def test_a_thinc_optimizer_inside_and_pending_gradients_resume(file):
    def make(seed):
        net = nn.Sequential(ts.as_torch(guest(seed), owner="thinc"), nn.Linear(4, 4))
        outer = optim.Adam(net.parameters(), 0.1)
        return ts.Checkpoint(net=net, inner=Adam(0.1), outer=outer, count=0)

    def step(run):
        (loss := run.net(torch.tensor(batch())).square().mean()).backward()
        run.count += 1
        if run.count % 2 == 0:
            run.net[0].thinc_model.finish_update(run.inner)
            run.outer.step()
            run.outer.zero_grad()
        return loss.item()

    check_resumes(make, step, file)


@pytest.mark.slow
def test_a_new_process_resumes(file):
    step(run := make(0))
    run.save(file)
    expected = [step(run), step(run)]
    in_new_process(f"""
        from tests.checkpoint.hosted.test_torch import make, step
        (run := make(1)).restore({str(file)!r})
        assert [step(run), step(run)] == {expected}
    """)


def test_a_host_forgets_the_passes_from_before_a_restore(file):
    hosted, X = ts.as_torch(chain(Linear(4, 4), Dropout(0.5)).initialize()), torch.tensor(DATA)
    run = ts.Checkpoint(model=hosted)
    run.save(file)
    expected = hosted(X)
    run.restore(file)
    numpy.random.seed(5)
    assert not torch.equal(hosted(X), expected)


def test_float32_state_of_a_bfloat16_weight_and_sparse_state_keep_their_values(file):
    def make(seed):
        torch.manual_seed(seed)
        net, table = nn.Linear(4, 4).bfloat16(), nn.Embedding(9, 4, sparse=True)
        optimizers = [optim.NAdam(net.parameters(), 0.1), optim.SGD(table.parameters(), 0.1, 0.9)]
        return ts.Checkpoint(net=net, table=table, optimizers=optimizers)

    run, fresh = make(0), make(1)
    run.net(run.table(torch.tensor([1, 2])).bfloat16()).sum().backward()
    for optimizer in run.optimizers:
        optimizer.step()
        optimizer.zero_grad()
    run.save(file)
    fresh.restore(file)
    for saved, restored in zip(run.optimizers, fresh.optimizers, strict=True):
        states = [x.state_dict()["state"] for x in (restored, saved)]
        torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_model_keeps_its_gradients_and_modes_and_its_weights_are_stored_once(file):
    step(run := make(0))
    gradients = [x.grad for x in run.net.parameters()]
    run.net.eval()
    run.save(file)
    assert all(x.grad is y for x, y in zip(run.net.parameters(), gradients, strict=True))
    assert not any(x.training for x in run.net.modules())
    (fresh := make(1)).restore(file)
    assert fresh.net.training
    with container.load(file, "checkpoint") as opened:
        assert "net/0.0/W" in opened.aliases and "net/1.weight" in opened.tensors


def test_what_does_not_fit_is_refused(file):
    step(run := make(0))
    check_refused(run, make(1, cls=optim.Adam), "class AdamW, but here it is Adam", file)
    check_refused(run, make(1, scheduler="cyclic"), "OneCycleLR, but here it is CyclicLR", file)
    saved = ts.Checkpoint(optimizer=run.optimizer)
    wider = ts.Checkpoint(optimizer=make(1, width=5).optimizer)
    check_refused(saved, wider, r"group1/weight0.*\(4, 4\), but here it is \(5, 4\)", file)
    flat = ts.Checkpoint(optimizer=optim.AdamW(run.net.parameters()))
    check_refused(saved, flat, r"groups were saved with \[6, 4\] weights.*\[10\]", file)
    other = make(1)
    step(other)
    other.scaler.load_state_dict = lambda state: 1 / (state["_growth_tracker"] - 1)
    step(other)
    check_refused(run, other, "'scaler': ZeroDivisionError", file)


def test_a_registered_saver_comes_first(file):
    class Mine(optim.SGD):
        pass

    class Saver:
        accepts = staticmethod(lambda obj: isinstance(obj, Mine))
        get_state = staticmethod(lambda obj: 7)
        set_state = staticmethod(lambda obj, state: vars(obj).update(seen=state))

    ts.registry.savers.register("tests.Mine.v1")(Saver)
    run = ts.Checkpoint(optimizer=Mine(nn.Linear(1, 1).parameters()))
    run.save(file)
    run.restore(file)
    assert run.optimizer.seen == 7
    plain = ts.Checkpoint(optimizer=optim.SGD(nn.Linear(1, 1).parameters()))
    check_refused(run, plain, "saver 'tests.Mine.v1'", file)


def golden_run():
    import optax
    from jax import numpy as jnp

    net = nn.Sequential(ts.as_torch(Linear(1, 2).initialize()))
    optimizer, params = optim.SGD(net.parameters(), 0.5, 0.5), {"w": jnp.zeros(2, "bfloat16")}
    scheduler, state = lr.ExponentialLR(optimizer, 0.5), optax.scale_by_adam().init(params)
    return ts.Checkpoint(net=net, scheduler=scheduler, params=params, state=state)


def write_golden():
    run = golden_run()
    run.net(torch.tensor([[1.0, 2.0]])).sum().backward()
    run.scheduler.optimizer.step()
    run.scheduler.step()
    run.params["w"] += 3
    run.state = run.state._replace(count=run.state.count + 5)
    run.save(GOLDEN)


def test_the_golden_file_loads():
    (run := golden_run()).restore(GOLDEN)
    optimizer = run.scheduler.optimizer
    assert run.net[0].thinc_model.get_param("b").tolist() == [-0.5]
    assert [x["momentum_buffer"].tolist() for x in optimizer.state.values()] == [[[1, 2]], [1]]
    assert optimizer.param_groups[0]["lr"] == 0.25 and run.scheduler.last_epoch == 1
    assert run.params["w"].tolist() == [3, 3] and run.state.count == 5
