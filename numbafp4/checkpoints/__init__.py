"""Reading and writing checkpoints. Nothing is unpickled, and data is mapped, not read."""
