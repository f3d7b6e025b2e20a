"""Fitting a store's images to an env, and drawing them on a device."""
