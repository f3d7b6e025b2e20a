"""Configs for the Meta-World families. Each states only what differs from the defaults."""
