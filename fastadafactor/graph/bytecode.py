"""Accepts code only if each instruction is known to act through its operands alone, on Python 3.11 to 3.13."""

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType

from .ir import require

# Not here: stores to globals and attributes, imports, `try`, `with`, `yield`, `match`, `in` and `is`.
KNOWN = """
    BINARY_OP BINARY_SLICE BINARY_SUBSCR COMPARE_OP STORE_SLICE STORE_SUBSCR TO_BOOL UNARY_INVERT UNARY_NEGATIVE
    UNARY_NOT UNARY_POSITIVE INTRINSIC_UNARY_POSITIVE
    DELETE_FAST LOAD_ATTR LOAD_CLOSURE LOAD_CONST LOAD_DEREF LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_CHECK
    LOAD_FAST_LOAD_FAST LOAD_GLOBAL LOAD_METHOD STORE_DEREF STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST
    BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP BUILD_SLICE BUILD_TUPLE DICT_MERGE INTRINSIC_LIST_TO_TUPLE LIST_APPEND
    LIST_EXTEND LIST_TO_TUPLE MAP_ADD UNPACK_EX UNPACK_SEQUENCE
    CALL CALL_FUNCTION_EX CALL_KW COPY_FREE_VARS KW_NAMES MAKE_CELL MAKE_FUNCTION PRECALL PUSH_NULL RESUME RETURN_CONST
    RETURN_VALUE SET_FUNCTION_ATTRIBUTE COPY EXTENDED_ARG NOP POP_TOP SWAP
    END_FOR FOR_ITER GET_ITER JUMP_BACKWARD JUMP_FORWARD JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP POP_JUMP_IF_FALSE
    POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE
    BUILD_STRING CONVERT_VALUE FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC LOAD_ASSERTION_ERROR RAISE_VARARGS RERAISE
"""
INSTRUCTIONS = frozenset(KNOWN.split())


@lru_cache(1024)
def global_names(code: CodeType, shared: tuple[str, ...]) -> tuple[str, ...]:
    """The globals that the code reads, inner functions included. `shared` are its closure's variables."""
    names = []
    steps = list(dis.get_instructions(code))
    for before, step in pairwise(steps[:1] + steps):
        name = step.argrepr if step.opname == "CALL_INTRINSIC_1" else step.opname
        name = name.replace("_FORWARD_IF", "_IF").replace("_BACKWARD_IF", "_IF")
        is_none = name == "IS_OP" and (before.opname, before.argval) == ("LOAD_CONST", None) and not step.is_jump_target
        escapes = step.opcode in dis.hasname and step.argval.startswith(("__", "format"))  # these reach internals
        escapes |= name == "STORE_DEREF" and step.argval in shared
        require((name in INSTRUCTIONS or is_none) and not escapes, f"`{code.co_name}` has {name}({step.argrepr})")
        if name == "LOAD_GLOBAL":
            names.append(step.argval)
        elif type(step.argval) is CodeType:
            names += global_names(step.argval, shared)
    return tuple(dict.fromkeys(names))
