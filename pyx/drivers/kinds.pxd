# The kinds of traversal, and of argument, that an elementwise operation declares.

cpdef enum:
    DENSE  # every element
    CHANNELS  # dense, but slot W has one value for each `channel_width` elements, and starts again after `channels`
    IN_TURN  # indexed rows; a repeated index steps again
    SUMMED  # indexed rows; the gradients of a repeated index are summed
    ALL_ROWS  # as SUMMED, and the other rows step with a zero gradient


cpdef enum:
    INPUT, UPDATED, RESULT, INDICES, NUMBER, FLAG
