"""The one shim, which gives the model of any backend Thinc's life cycle."""
