"""Layers and architectures for configs. Entry points name these, so they import no framework."""
