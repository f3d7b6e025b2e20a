"""The run folder: checkpoints, metrics, results and the report."""
