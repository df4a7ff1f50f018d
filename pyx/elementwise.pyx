"""The elementwise driver and its rules: the optimizer primitives and the activations.

A rule is arithmetic on one vector of elements. `sweep` makes a loop of it, a traversal runs that loop over arrays or
rows on threads, and a `Plan` binds a Python call's arguments to a traversal.
"""

from drivers.kinds cimport (
    ALL_ROWS, CHANNELS, DENSE, FLAG, INDICES, INPUT, IN_TURN, NUMBER, RESULT, ROWS, SUMMED, UPDATED,
)
from dtype cimport BF16, F32, item_size
from output cimport finish_streaming
from rules.activations cimport activation_loops
from rules.optimizers cimport derive, optimizer_loops
from rules.vocabulary cimport MIXED, SCALARS, Constants, Frame, Loop, usual_dtype
from slots cimport GRAD, M, MASK, ONE_MINUS, OUT, W
from tasks cimport faster_alone, run_tasks
from vec cimport LANES, element, load, prefetch, splat, store, vec

include "elementwise/spans.pxi"
include "elementwise/channels.pxi"
include "elementwise/indexed.pxi"
include "elementwise/threads.pxi"
include "elementwise/binding.pxi"
