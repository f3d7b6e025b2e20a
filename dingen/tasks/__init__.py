"""What is learned and how it is scored. Each kind has a folder, with its data, rewards and evaluators."""
