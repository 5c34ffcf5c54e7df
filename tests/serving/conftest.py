import pytest

from tests.spacy.conftest import paths  # noqa: F401
from tests.spacy.tiny_models import write_model


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    options = {"num_hidden_layers": 1, "intermediate_size": 64}
    return write_model("bert", tmp_path_factory.mktemp("bert"), **options)
