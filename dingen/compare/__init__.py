"""Comparing many runs: statistics, tables and one page."""
