"""Task families on Meta-World, which the `metaworld` extra installs."""
