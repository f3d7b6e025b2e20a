"""Offline RL and imitation."""
