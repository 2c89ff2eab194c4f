"""Running a function on two threads at once, within one call of a kernel.

The second thread is the system's own, and has ended when the kernel returns. So it never waits for
the GIL, and closing, forking and Ctrl-C need not know of it.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .calls import join_thread, start_thread
from .jit import helper

_I64 = ir.IntType(64)
Result = tuple[int, int]


def on_two_threads(function: Any) -> Callable[[Any, Any], tuple[Result, Result]]:
    """A helper that calls the compiled `function` with each of two tuples of arguments.

    If no thread can be started, the calls take turns.
    """
    call_later, result_of = _deferred(function)

    @helper
    def both(own: Any, other: Any) -> tuple[Result, Result]:
        entry, job = call_later(other)
        thread = start_thread(entry, job)
        result = function(*own)
        if thread == 0:
            return result, function(*other)
        join_thread(thread)
        return result, result_of(job)

    return both


def _deferred(function: Any) -> tuple[Callable[[Any], Result], Callable[[int], Result]]:
    """A *job* is a result and then the arguments, on the stack. A C function carries it out."""
    pair = types.UniTuple(types.int64, 2)

    def call_later(typing: Any, arguments: Any) -> Any:
        function.compile(tuple(arguments))
        compiled = function.overloads[tuple(arguments)]

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            layout = ir.LiteralStructType([context.get_value_type(pair), values[0].type])
            job = cgutils.alloca_once(builder, layout)
            builder.store(values[0], cgutils.gep_inbounds(builder, job, 0, 1))

            kind, name = ir.FunctionType(_I64, [job.type]), builder.module.get_unique_name("job")
            entry = ir.Function(builder.module, kind, name)
            entry.linkage = "internal"
            inner = ir.IRBuilder(entry.append_basic_block())
            result, stored = (cgutils.gep_inbounds(inner, entry.args[0], 0, at) for at in (0, 1))
            unpacked = cgutils.unpack_tuple(inner, inner.load(stored))
            call = compiled.fndesc, compiled.signature, unpacked
            inner.store(context.call_internal_no_propagate(inner, *call)[1], result)
            inner.ret(_I64(0))
            addresses = [builder.ptrtoint(each, _I64) for each in (entry, job)]
            return context.make_tuple(builder, pair, addresses)

        return pair(arguments), generate

    def result_of(typing: Any, job: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            kind = context.get_value_type(pair).as_pointer()
            return builder.load(builder.inttoptr(values[0], kind))

        return pair(types.int64), generate

    return cast(Any, intrinsic(call_later)), cast(Any, intrinsic(result_of))
