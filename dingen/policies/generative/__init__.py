"""Algorithms for text and images."""
