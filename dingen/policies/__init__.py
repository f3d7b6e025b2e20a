"""Algorithms, one a file: their losses and how they act."""
