"""A resumed run ends bit for bit where the run that was never saved ends."""

import pickle

from tests.reference import in_new_process
from tests.training.runs import FRAMEWORKS, make, outcome, train


def test_four_frameworks_resume_exactly_in_a_new_process(tmp_path):
    run = train(make(FRAMEWORKS), 4)
    run.save(tmp_path / "run.h5")
    expected = outcome(train(run, 5))
    code = """
        import pickle, sys, pathlib
        from tests.training.runs import *
        Linear(2, 2)  # So that no layer has the id that it had.
        run = make(FRAMEWORKS, seed=9)
        run.restore(sys.argv[1] + "/run.h5")
        pathlib.Path(sys.argv[1], "end").write_bytes(pickle.dumps(outcome(train(run, 5))))
    """
    in_new_process(code, tmp_path)
    assert pickle.loads((tmp_path / "end").read_bytes()) == expected
    run.restore(tmp_path / "run.h5")
    assert outcome(train(run, 5)) == expected
