"""What control and logs share: tasks whose data is episodes."""
