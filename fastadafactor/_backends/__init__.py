"""What does the arithmetic of a step. The CPU backend itself is the native `Batch`."""
