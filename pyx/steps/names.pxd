# What Python refers to by name in a step. constants.pyx shows these to it.

# The rules of the optimizer classes.
cpdef enum:
    ADAFACTOR, ADAM, SGD, LION

# A job's operands. Each part of an algorithm's state names one as its role.
cpdef enum:
    WEIGHTS, GRADIENT, EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ, EXP_AVG_SQ_ROW, EXP_AVG_SQ_COL, RMS, STEP, OPERANDS

# What became of a parameter. BAD_NORM is another parameter's fault, and TAKEN_BACK is BAD_WEIGHTS seen late.
cpdef enum:
    STEPPED, BAD_GRADIENT, BAD_WEIGHTS, BAD_UPDATE, BAD_NORM, TAKEN_BACK
