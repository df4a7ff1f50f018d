"""The enums that fa.ops refers to by name, which `cpdef` makes attributes of this module."""

include "slots.pxd"
include "drivers/kinds.pxd"
include "steps/names.pxd"
