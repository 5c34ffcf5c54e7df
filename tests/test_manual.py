import pytest

from tests.manual import run_code


@pytest.mark.parametrize("page", ["wrapping", "saving", "sequences", "migrating", "gpu"])
def test_the_code_in_a_page_runs(page):
    assert run_code(f"docs/{page}.md").__dict__.keys() & {"model", "PyTorchWrapper"}


def test_the_readmes_model_learns_the_digits_that_it_never_saw():
    readme = run_code("README.md")
    guesses = readme.model.predict(readme.X[1400:]).argmax(1)
    assert (guesses == readme.y[1400:]).mean() > 0.9
