"""Running a kernel on two threads at once.

The second thread is the system's own, and has ended when the call returns. So it never waits for
the GIL, and closing, forking and Ctrl-C need not know of it. Beside a busy Python thread, a batch
of 11 MB took 7.5 ms, and 12.9 ms with a `ThreadPoolExecutor`; with none, the two were alike.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .calls import join_thread, start_thread
from .jit import address_of_code, bound, kernel
from .machine import call1, load64

Pair = tuple[int, int]
_I64, _PAIR = ir.IntType(64), types.UniTuple(types.int64, 2)


def on_two_threads(
    function: Callable[..., Pair], *example: Any
) -> Callable[..., tuple[Pair, Pair]]:
    """Like `bound`, but the result takes two tuples of arguments, and gives a result for each.

    If no thread can be started, the calls take turns.
    """
    return partial(bound(_both, 0, example, example), address_of_code(function, *example))


@kernel
def _both(code: int, own: Any, other: Any) -> tuple[Pair, Pair]:
    """Linking the kernel in, and not calling it by its address, would compile it twice."""
    (run, first), (_, second) = _job(code, own), _job(code, other)
    thread = start_thread(run, second)
    call1(run, first)
    if thread == 0:
        call1(run, second)
    else:
        join_thread(thread)
    return (load64(first), load64(first + 8)), (load64(second), load64(second + 8))


def _type_job(typing: Any, code: Any, arguments: Any) -> Any:
    """A *job* is room for a result, a kernel's address and its arguments, on the stack.

    `_job` returns the address of a C function that carries it out, and its own.
    """

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        members = [context.get_value_type(_PAIR), *(value.type for value in values)]
        job = cgutils.alloca_once(builder, ir.LiteralStructType(members))
        for index, value in enumerate(values, 1):
            builder.store(value, cgutils.gep_inbounds(builder, job, 0, index))

        name = builder.module.get_unique_name("run_job")
        run = ir.Function(builder.module, ir.FunctionType(_I64, [job.type]), name)
        run.linkage, inner = "internal", ir.IRBuilder(run.append_basic_block())
        result, address, stored = (cgutils.gep_inbounds(inner, *run.args, 0, at) for at in range(3))
        signature, convention = (_PAIR, arguments.types), context.call_conv
        kind = convention.get_function_type(*signature).as_pointer()
        callee = inner.inttoptr(inner.load(address), kind)
        unpacked = cgutils.unpack_tuple(inner, inner.load(stored))
        inner.store(convention.call_function(inner, callee, *signature, unpacked)[1], result)
        inner.ret(_I64(0))
        addresses = [builder.ptrtoint(each, _I64) for each in (run, job)]
        return context.make_tuple(builder, _PAIR, addresses)

    return _PAIR(types.int64, arguments), generate


_job: Callable[[int, Any], Pair] = intrinsic(_type_job)
