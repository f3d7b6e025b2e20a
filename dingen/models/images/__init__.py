"""Autoencoders, embedders and denoisers for images."""
