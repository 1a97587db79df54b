"""Arrays in and out; compiling, assembling, caching and launching kernels."""
