"""Casts between floats and the narrow formats. `casts.py` chooses between two families of kernels.

vectorized/   run at memory speed, for aligned arrays and common blocks
generic/      take any shape, on any GPU and in the simulator
"""
