"""The catalogue tables through which names in saved bytes resolve.

Another package adds to them through the entry point groups `thinc_shims_models`,
`thinc_shims_backends`, `thinc_shims_savers` and `thinc_shims_export_rules`.
"""

import catalogue

__all__ = ["backends", "export_rules", "models", "savers"]

models = catalogue.create("thinc_shims", "models", entry_points=True)
backends = catalogue.create("thinc_shims", "backends", entry_points=True)
savers = catalogue.create("thinc_shims", "savers", entry_points=True)
export_rules = catalogue.create("thinc_shims", "export_rules", entry_points=True)
