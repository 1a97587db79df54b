"""What happens to one value, written once for CPU vectors, GPU threads and the simulator."""
