"""The Triton kernels. Each launch works through a list of tiles, from any number of parameters.

No program reads what another writes in the same launch, and there are no atomics, so results repeat bit for bit.
Only a launch with APPLY writes to a parameter or its state, and one such launch writes all of them.
"""
