"""Logs: tasks that have no simulator."""
