"""Keras models export through the framework under Keras."""

from .runtime import BELOW

EXPORTER = BELOW.exporter
