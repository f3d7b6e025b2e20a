"""A task family that needs no simulator."""
