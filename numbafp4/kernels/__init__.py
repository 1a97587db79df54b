"""The GPU kernels, each with the host function that launches it. Loaded by the first GPU call."""
