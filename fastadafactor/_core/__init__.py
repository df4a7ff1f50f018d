"""What the NumPy and PyTorch optimizers share: their options, their state, and the course of a step."""
