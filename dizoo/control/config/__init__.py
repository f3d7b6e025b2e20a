"""Configs for the single tasks. Each states only what differs from the defaults."""
