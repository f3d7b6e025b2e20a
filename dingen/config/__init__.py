"""Loading, overriding and validating configs. Nothing here imports torch."""
