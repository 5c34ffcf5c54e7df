"""Saving and restoring all that a training run needs in order to go on."""
