"""Thinc models and custom gradients inside the frameworks."""
