"""Speed and memory, beside other libraries. Run each with `python -m benchmarks.NAME`."""
