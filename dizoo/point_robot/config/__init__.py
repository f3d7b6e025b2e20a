"""Configs for point-robot. Each states only what differs from the defaults."""
