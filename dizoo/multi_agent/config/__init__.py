"""Sable and its baseline on the multi-agent tasks."""
