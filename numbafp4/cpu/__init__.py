"""The CPU backend: compiled loops over `arithmetic`, run on a pool of threads."""
