"""All that knows a framework, in one folder for each.

The rest of the package reaches these only through the table in `thinc_shims.framework`.
"""
