"""The exporter of Keras models, which is that of the framework under Keras."""

from .runtime import BELOW

EXPORTER = BELOW.exporter
