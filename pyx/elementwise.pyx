"""The elementwise driver and its rules: the optimizer primitives and the activations.

A rule is arithmetic on one vector of elements. `sweep` makes a loop of it, a traversal runs that loop over arrays or
rows on threads, and a `Plan` binds a Python call's arguments to a traversal.
"""

include "elementwise/sweep.pxi"
include "elementwise/optimizers.pxi"
include "elementwise/activations.pxi"
include "elementwise/spans.pxi"
include "elementwise/channels.pxi"
include "elementwise/indexed.pxi"
include "elementwise/threads.pxi"
include "elementwise/binding.pxi"
