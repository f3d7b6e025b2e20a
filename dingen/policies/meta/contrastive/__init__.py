"""Context encoders that tell tasks apart by a metric loss, each with a further loss of its own."""
