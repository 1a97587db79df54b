"""Every PTX instruction the kernels use: its text, operands, architectures and Python model."""
