"""Offline meta-RL: learn from logged tasks, and solve unseen ones."""
