KERNEL: object
RECORDING_KERNEL: object
RECORDINGS: list[tuple[int, int, object]]
