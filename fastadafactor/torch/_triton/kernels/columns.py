"""The columns of the two tables that describe a step. Each has a row for each parameter, which is called a job."""

import triton.language as tl

from ...._native import constants


def numbered(start: int, count: int) -> list[tl.constexpr]:
    return [tl.constexpr(int(start) + index) for index in range(count)]


# `jobs` is int64. First come the addresses of the operands.
WEIGHTS, GRADIENT, EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ, ROW_STATISTIC, COLUMN_STATISTIC, RMS, STEP = (
    tl.constexpr(int(getattr(constants, name)))
    for name in (
        *("WEIGHTS", "GRADIENT", "EXP_AVG", "EXP_AVG_SQ", "MAX_EXP_AVG_SQ"),
        *("EXP_AVG_SQ_ROW", "EXP_AVG_SQ_COL", "RMS", "STEP"),
    )
)
# Then those of a matrix's scratch. A field for columns follows the one for rows, so a kernel can add an axis to that.
# MEANS is each slice's mean row statistic. The PARTS are the tiles' shares of these three sums.
ROW_SUMS, COLUMN_SUMS, MEANS, ROW_PARTS, COLUMN_PARTS, MEAN_PARTS, NEW_ROWS, NEW_COLUMNS = numbered(
    constants.OPERANDS, 8
)
SLICES, ROWS, COLUMNS, WHOLE_ROWS, WHOLE_COLUMNS, SIZE, ITEM_SIZE = numbered(NEW_COLUMNS.value + 1, 7)
# A matrix is BANDS tiles high and STRIPES wide. KEY holds the stream of noise, until `begin` makes it this step's key.
FIRST_TILE, TILES, BANDS, STRIPES, KEY = numbered(ITEM_SIZE.value + 1, 5)
# Slices lie along two axes, and this is the length of the inner one. Then each operand has a stride for each of the
# outer slices, the inner slices, the rows and the columns.
INNER_SLICES, STRIDES = numbered(KEY.value + 1, 2)
FIELDS = tl.constexpr(STRIDES.value + 4 * (COLUMN_STATISTIC.value + 1))

# `numbers` is float32. It starts with the algorithm's coefficients, by their names.
COEFFICIENTS = (
    *("lr", "epsilon", "beta1", "one_minus_beta1", "beta2", "one_minus_beta2", "weight_decay", "l2", "unbias1"),
    *("mean_floor", "max_factor", "decay", "rms", "grad_scale", "outcome"),
)
LR, EPSILON, BETA1, ONE_MINUS_BETA1, BETA2, ONE_MINUS_BETA2, WEIGHT_DECAY, L2, UNBIAS1 = numbered(0, 9)
MEAN_FLOOR, MAX_FACTOR, DECAY, NEW_RMS, GRAD_SCALE, OUTCOME = numbered(9, 6)
NEW_STEP, TOTALS = numbered(len(COEFFICIENTS), 2)  # the sums of squares of the gradient, the weights and the update
NUMBERS = tl.constexpr(TOTALS.value + 3)
