"""Image generators, and GRPO on them."""
