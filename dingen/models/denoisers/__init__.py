"""Denoisers of actions and plans."""
