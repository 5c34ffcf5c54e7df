"""What a `test_compat.py` checks once a private name is gone."""

import warnings

import pytest
from thinc.api import Adam

from tests.reference import close, layer_weights, native, random, train
from thinc_shims import ShimError, wrap


def check_ordinary_model(kit):
    """A new model trains as Thinc's own layers do, and goes through bytes."""
    pairs, X = layer_weights(4, 8, 3), random(5, 4)
    model = train(wrap(kit.dense(pairs)), Adam(0.05), 2)
    other = wrap(kit.dense(layer_weights(4, 8, 3, seed=1))).from_bytes(model.to_bytes())
    close(other.predict(X), train(native(pairs), Adam(0.05), 2).predict(X))


def warns(feature):
    """The feature, which checks its own result, still works and says once what is gone."""

    def check(private, folder):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            feature(folder)
        assert sum(f"has no {private}, so" in str(each.message) for each in caught) == 1

    check.feature = feature
    return check


def raises(feature):
    def check(private, folder):
        with pytest.raises(ShimError, match=f"has no {private}, so"):
            feature(folder)

    check.feature = feature
    return check
