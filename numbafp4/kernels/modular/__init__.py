"""Modular products on a GPU: split into digits, multiply on the tensor cores' main loop, and join."""
