"""Any framework's model as a Thinc layer."""

__version__ = "0.1.0"
