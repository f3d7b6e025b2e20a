"""Diffusion and flow models for tensors of any shape: processes, samplers and guidance."""
