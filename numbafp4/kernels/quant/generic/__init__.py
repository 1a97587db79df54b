"""Casts in plain Numba, for any shape, for any GPU and for the simulator.

They hold no inline PTX, except that `"stochastic_fast"` uses `cvt.rs` on the GPUs that have it.
"""
