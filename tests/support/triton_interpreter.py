"""Runs Triton's kernels on a CPU."""

import os
from importlib.util import find_spec

import numpy as np


def interpret_kernels():
    """Call it before any kernel is imported, since Triton reads the setting when a kernel is defined."""
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        _type_comparisons_as_booleans()


def _type_comparisons_as_booleans():
    """Triton 3.9's interpreter gives a comparison its operands' type, where the compiler gives it int1.

    In `mask & (scalar > 0)` the scalar's result is then broadcast as integers, which `tl.load` refuses as a mask.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    binary_op = InterpreterBuilder.binary_op

    def typed(builder, left, right, operation):
        result = binary_op(builder, left, right, operation)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    InterpreterBuilder.binary_op = typed
