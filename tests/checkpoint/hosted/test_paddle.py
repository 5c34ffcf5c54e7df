import functools

import paddle
import pytest
from paddle import nn, optimizer
from paddle.optimizer import lr

import thinc_shims as ts

from .runs import batch, check_refused, check_resumes, guest

RATES = {
    "warmup": lambda: lr.LinearWarmup(lr.CosineAnnealingDecay(0.05, 9), 2, 0.01, 0.05),
    "restarts": lambda: lr.CosineAnnealingWarmRestarts(0.05, 2, T_mult=2),
    "plateau": lambda: lr.ReduceOnPlateau(0.05, "max", patience=1),
    "lambda": lambda: lr.LambdaDecay(0.05, lambda step: 0.9**step),
    "constant": lambda: 0.05,
}


def make(seed, cls=optimizer.AdamW, rate="warmup", width=4, grouped=True):
    """Each call's tensors have other names, as those of another process may."""
    net = nn.Sequential(ts.as_paddle(guest(seed)), nn.Linear(4, width), nn.Dropout(0.1))
    groups = [
        {"params": net[0].parameters(), "learning_rate": 0.5},
        {"params": net[1].parameters()},
    ]
    scheduler = RATES[rate]()
    return ts.Checkpoint(
        net=net,
        optimizer=cls(learning_rate=scheduler, parameters=groups if grouped else net.parameters()),
        scheduler=scheduler,
    )


def step(run):
    X = paddle.to_tensor(batch())
    (loss := (run.net(X) - X).square().mean()).backward()
    run.optimizer.step()
    run.optimizer.clear_grad()
    if isinstance(run.scheduler, lr.LRScheduler):
        run.scheduler.step(*[loss] * isinstance(run.scheduler, lr.ReduceOnPlateau))
    else:
        run.optimizer.set_lr(run.optimizer.get_lr() * 0.9)
    return float(loss)


@pytest.mark.parametrize("rate", RATES)
def test_schedulers_resume_exactly(rate, file):
    check_resumes(functools.partial(make, rate=rate), step, file)


@pytest.mark.parametrize(
    "cls",
    [
        *(optimizer.Momentum, optimizer.RMSProp, optimizer.Adamax, optimizer.Lamb, optimizer.SGD),
        functools.partial(optimizer.Adam, use_multi_tensor=True),
        functools.partial(optimizer.Momentum, use_multi_tensor=True),
    ],
)
@pytest.mark.parametrize("before", [0, 3])
def test_optimizers_resume_exactly(cls, before, file):
    check_resumes(functools.partial(make, cls=cls, grouped=False), step, file, before)


def test_paddles_own_state_dict_works_after_a_restore(file):
    step(run := make(0))
    run.save(file)
    (fresh := make(1)).restore(file)
    assert f"{fresh.net[1].weight.name}_moment1_0" in fresh.optimizer.state_dict()


def test_float32_masters_go_by_position_too(file):
    def make(seed):
        paddle.seed(seed)
        (net := nn.Linear(4, 4)).to(dtype="bfloat16")
        adam = optimizer.Adam(parameters=net.parameters(), multi_precision=True)
        return ts.Checkpoint(net=net, optimizer=adam)

    def build(run):  # A step would do this, but the CPU has no kernel for it.
        block = paddle.static.default_main_program().global_block()
        run.optimizer._create_accumulators(block, run.net.parameters())
        return run.optimizer._get_accumulator_master("moment1", run.net.weight)

    build(run := make(0)).set_value(paddle.ones([4, 4]))
    run.save(file)
    (fresh := make(1)).restore(file)
    assert (build(fresh) == 1).all()
    masters = [x.optimizer.state_dict()["master_weights"][x.net.weight.name] for x in (run, fresh)]
    assert masters[0].tolist() == masters[1].tolist()


def test_what_does_not_fit_is_refused(file):
    step(run := make(0))
    check_refused(run, make(1, optimizer.Adam), "class AdamW, but here it is Adam", file)
    check_refused(run, make(1, rate="lambda"), "LinearWarmup, but here it is LambdaDecay", file)
    check_refused(run, make(1, grouped=False), r"saved with \[6, 2\] weights", file)
    check_refused(run, make(1, width=5), r"saved as \(4, 4\), but here it is \(4, 5\)", file)
