"""Paddle layers."""
