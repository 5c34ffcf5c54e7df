import pytest
import spacy

from . import corpus


@pytest.fixture(scope="session")
def paths(tmp_path_factory):
    path = corpus.write(tmp_path_factory.mktemp("corpus") / "tiny.spacy", spacy.blank("en").vocab)
    return {"paths.train": path, "paths.dev": path}
