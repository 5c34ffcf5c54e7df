"""Acting on the parts of a tree by path: groups, freezing, clipping and state dicts."""
