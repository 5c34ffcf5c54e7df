"""The errors that the package raises."""


class ShimError(ValueError):
    """A wrapped model was given something that it can't use."""


class LoadError(ShimError):
    """Saved data is damaged, unsafe, or doesn't fit the model."""


class MissingFrameworkError(ShimError, ImportError):
    """A framework that the call needs is not installed."""
