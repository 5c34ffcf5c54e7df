"""The objects that a checkpoint holds: finding them, storing them, and putting them back."""
