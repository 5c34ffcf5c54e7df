"""A schedule goes on from where it was, although a generator can't be saved."""

import itertools

import pytest
from thinc import api as thinc

import thinc_shims as ts
from tests.checkpoint.runs import make, train


def repeating():
    for rate in [1, 2] * 20:  # Only the loop's own iterator tells the laps apart.
        yield rate / 10


SCHEDULES = {
    "constant": lambda: thinc.constant(0.1),
    "constant_then": lambda: thinc.constant_then(0.1, 4, thinc.decaying(0.1, 0.5)),
    "compounding": lambda: thinc.compounding(0.1, 0.2, 1.5),
    "slanted": lambda: thinc.slanted_triangular(0.1, 50),
    "warmup": lambda: thinc.warmup_linear(0.1, 3, 50),
    "cyclic": lambda: thinc.cyclic_triangular(0.1, 0.2, 2),
    "list": lambda: [0.1] * 10 + [0.2, 0.3],
    "used up": lambda: [0.1, 0.2],
    "finished": lambda: (rate for rate in (0.1, 0.2)),
    "chain": lambda: itertools.chain([0.3] * 9, itertools.repeat(0.1, 5), [0.2]),
    "repeating": repeating,
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.h5"


def rates(optimizer, steps):
    return [(optimizer.learn_rate, optimizer.step_schedules())[0] for _ in range(steps)]


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_new_optimizer_goes_on_from_the_saved_step(name, is_late, file):
    optimizer = thinc.Adam(SCHEDULES[name]())
    if not is_late:
        ts.Checkpoint(optimizer=optimizer)
    rates(optimizer, 7)
    ts.Checkpoint(optimizer=optimizer).save(file)
    expected = rates(thinc.Adam(SCHEDULES[name]()), 47)[7:]
    assert rates(optimizer, 40) == expected
    for resumed in (thinc.Adam(SCHEDULES[name]()), optimizer):
        ts.Checkpoint(optimizer=resumed).restore(file)
        assert rates(resumed, 40) == expected


def test_another_schedule_goes_on_from_the_same_step_with_a_warning(file):
    train(make(), 2).save(file)
    longer = make()
    longer.optimizer = thinc.Adam(thinc.warmup_linear(0.05, 3, 90))
    with pytest.warns(UserWarning, match="not the schedule that was saved"):
        longer.restore(file)
    assert rates(longer.optimizer, 9) == rates(thinc.Adam(thinc.warmup_linear(0.05, 3, 90)), 11)[2:]


def test_a_schedule_on_one_side_only_is_no_match(file):
    train(make(), 2).save(file)
    constant = make()
    constant.optimizer = thinc.Adam(0.1)
    with pytest.raises(ts.LoadError, match="Only in the file: 'optimizer/schedules/learn_rate'"):
        constant.restore(file)


def test_a_position_that_is_not_found_is_refused_and_costs_no_values(file):
    def late(schedule):
        run = make()
        vars(run)["optimizer"] = thinc.Adam(schedule)
        return train(run, 3)

    late(thinc.decaying(0.1, 0.5)).save(file)
    other = make()
    other.optimizer = thinc.Adam(thinc.decaying(0.1, 0.25))
    with pytest.raises(ts.LoadError, match="never comes to the saved position"):
        other.restore(file)
    assert rates(other.optimizer, 3) == rates(thinc.Adam(thinc.decaying(0.1, 0.25)), 3)
    with pytest.raises(ts.ShimError, match="Make the Checkpoint before the first step"):
        late(itertools.cycle([0.1, 0.2])).save(file)


def test_a_schedule_that_hides_its_position_is_counted(file):
    run, resumed = make(), make()
    run.optimizer, resumed.optimizer = (thinc.Adam(itertools.cycle([0.1, 0.2, 0.3])) for _ in "ab")
    train(run, 4).save(file)
    resumed.restore(file)
    assert rates(resumed.optimizer, 3) == [0.2, 0.3, 0.1]


def test_a_generator_of_the_users_moves_on_but_not_back(file):
    sizes, fresh = (thinc.compounding(1.0, 100.0, 2.0) for _ in "ab")
    assert list(itertools.islice(sizes, 3)) == [1, 2, 4]
    ts.Checkpoint(sizes=sizes).save(file)
    ts.Checkpoint(sizes=fresh).restore(file)
    assert next(fresh) == next(sizes) == 8
    with pytest.raises(ts.LoadError, match="Pass a new iterator"):
        ts.Checkpoint(sizes=sizes).restore(file)
    assert next(sizes) == 16
    with pytest.raises(ts.ShimError, match="doesn't show how far"):
        ts.Checkpoint(sizes=itertools.cycle([1])).save(file)


def test_a_generator_whose_passes_differ_only_in_a_long_list_warns(tmp_path, recwarn):
    def passes():
        order = list(range(200))
        while True:
            order.reverse()
            yield from order

    for count, is_ambiguous in ((50, False), (250, True)):
        list(itertools.islice(data := passes(), count))
        ts.Checkpoint(data=data).save(tmp_path / "run.h5")
        ts.Checkpoint(data=passes()).restore(tmp_path / "run.h5")
        assert any("another pass" in str(each.message) for each in recwarn) == is_ambiguous


def test_an_optimizers_attribute_that_is_not_saved_is_named(tmp_path):
    class Noisy(thinc.Optimizer):
        pass

    optimizer = Noisy(0.1)
    optimizer.noise = itertools.count()
    with pytest.warns(UserWarning, match="optimizer.noise is a count"):
        ts.Checkpoint(optimizer=optimizer).save(tmp_path / "run.h5")
