"""Language models, with their sampling and scoring."""
