"""A pytest plugin that puts this package's names in the place of Thinc's, for Thinc's tests."""

import thinc.api
import thinc.layers.pytorchwrapper

import thinc_shims

thinc.api.enable_tensorflow()
for module in (thinc.api, thinc.layers.pytorchwrapper):
    for name in thinc_shims.__all__:
        if hasattr(module, name) and name != "registry":
            setattr(module, name, getattr(thinc_shims, name))
