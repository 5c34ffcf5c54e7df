"""The limits on an encoder's size. Any saved file may name an encoder, and give its arguments."""

from thinc_shims.errors import ShimError

MAX_DEPTH = 1000
MAX_WEIGHTS = 2**30


def check_sizes(width: int, depth: int, window_size: int) -> None:
    if depth > MAX_DEPTH or int(depth) * int(width) ** 2 * (2 * int(window_size) + 1) > MAX_WEIGHTS:
        raise ShimError(
            f"An example encoder has at most {MAX_DEPTH:,} layers and {MAX_WEIGHTS:,} weights, but "
            f"this one has {width=}, {depth=} and {window_size=}. Register a model of your own."
        )
