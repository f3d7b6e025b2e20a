"""The formats in which robot demonstrations are published."""
