"""The language that kernels are written in: the specialiser, and PTX instructions with their models."""
