"""The optimizers as data, one module each: arguments, state, coefficients, and the formula for the portable backend."""
