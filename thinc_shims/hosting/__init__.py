"""Running a Thinc model inside another framework. Each framework's `host.py` builds on this."""
