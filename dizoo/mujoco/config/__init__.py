"""Configs for the MuJoCo families. Each states only what differs from the defaults."""
