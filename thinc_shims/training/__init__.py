"""The state of a whole tree of layers."""
