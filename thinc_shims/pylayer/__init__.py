"""One custom gradient for every framework. Each framework's `pylayer.py` builds on this."""
