KERNEL: object
