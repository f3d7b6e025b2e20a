"""Observations with images: how a store holds them, fits them to an env, and draws them."""
