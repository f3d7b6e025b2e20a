"""GRPO and MAPO on the language tasks."""
