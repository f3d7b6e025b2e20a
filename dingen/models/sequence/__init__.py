"""Sequence models over steps and agents."""
