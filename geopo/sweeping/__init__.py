"""Trains many runs from one config. `loop.sweep` is the way in."""
