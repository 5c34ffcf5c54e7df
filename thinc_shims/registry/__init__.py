"""The catalogue tables through which names in saved bytes resolve.

Another package adds to them through the entry point groups `thinc_shims_models` and
`thinc_shims_backends`.
"""

import catalogue

__all__ = ["backends", "models"]

models = catalogue.create("thinc_shims", "models", entry_points=True)
backends = catalogue.create("thinc_shims", "backends", entry_points=True)
