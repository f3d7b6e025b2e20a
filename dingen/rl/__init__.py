"""Reinforcement-learning maths as pure functions."""
