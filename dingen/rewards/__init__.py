"""Rewards for what a model generates, called on whole batches."""
