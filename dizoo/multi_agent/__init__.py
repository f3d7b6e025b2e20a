"""Cooperative tasks for several agents."""
