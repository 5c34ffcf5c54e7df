"""The errors that the package raises."""


class ShimError(ValueError):
    """A wrapped model was given something that it can't use."""


class LoadError(ShimError):
    """Saved data is damaged, unsafe, or doesn't fit the model."""


class MissingFrameworkError(ShimError, ImportError):
    """A framework that the call needs is not installed."""


def check_version(what: str, version: int, newest: int) -> None:
    """Refuse stored data that a later release wrote."""
    if version > newest:
        raise LoadError(
            f"{what} has format version {version}, and this thinc-shims reads up to version "
            f"{newest}. Upgrade it: pip install --upgrade thinc-shims"
        )
