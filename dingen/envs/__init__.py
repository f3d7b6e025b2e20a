"""Spaces, and stepping environments in batches."""
