"""MindSpore's optimizer and activation primitives, LayerNorm and wide sums, as functions on NumPy arrays."""
