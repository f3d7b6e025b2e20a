"""Models that infer a task."""
