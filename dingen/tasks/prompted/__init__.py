"""What text and images share: prompts, rewards, and groups of responses."""
