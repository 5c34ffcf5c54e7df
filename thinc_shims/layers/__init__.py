"""Thinc layers around a shim."""
