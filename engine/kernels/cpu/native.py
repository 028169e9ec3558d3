"""What the CPU kernels need of Numba: raw pointers, atomics, calls by address, and conversions that vectorise."""

# Numba turns each intrinsic into a function without its first parameter, which a type checker cannot follow.
# pyright: reportCallIssue=false, reportArgumentType=false, reportIndexIssue=false, reportOperatorIssue=false

import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core import config as numba_config
from numba.extending import intrinsic

FLOAT32, BFLOAT16, FLOAT16 = range(3)
PANEL = 16  # columns of a weight panel, and tokens of a cache block
LINE_BYTES = 64

f32: Any = numba.float32
i32: Any = numba.int32
u32: Any = numba.uint32
_FAST = {"reassoc", "contract", "nsz", "arcp"}  # not nnan or ninf: masks and banned tokens are -inf
_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()

# Numba notices a change only in a function's own file, so the cache is named after all of them.
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "embermesh", _SOURCES.hexdigest()[:16])


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function for use by kernels."""
    return numba.njit(fastmath=_FAST, error_model="numpy", no_cpython_wrapper=True, forceinline=True)(function)


def cached(decorator: Callable[..., Any], signature: Any, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile now, or load the machine code that an earlier start left."""

    def compile_function(function: Callable[..., Any]) -> Any:
        config: Any = numba_config
        usual, config.CACHE_DIR = config.CACHE_DIR, config.CACHE_DIR or str(_CACHE)
        try:
            return decorator(signature, cache=True, error_model="numpy", **options)(function)
        finally:
            config.CACHE_DIR = usual

    return compile_function


# An operation runs one of its tasks: (its arguments on the tape, the task, the address of the thread's scratch).
operation = cached(numba.cfunc, types.void(types.CPointer(types.int64), types.int64, types.int64), fastmath=_FAST)


def _primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make an intrinsic of a function that emits its LLVM instructions, given a builder and the arguments."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(builder, *arguments)
            return context.get_dummy_value() if result is types.void else value

        typed = result(*parameters), generate
        arities = (lambda _: typed, lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed)
        return intrinsic(arities[len(parameters)])

    return define


def _pointer_to(element: Any, lowered: ir.Type) -> Any:
    return _primitive(types.CPointer(element), types.int64)(lambda b, at: b.inttoptr(at, lowered.as_pointer()))


def _call(builder: Any, name: str, result: ir.Type, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **options)


floats = _pointer_to(types.float32, _F32)
ints = _pointer_to(types.int32, _I32)
longs = _pointer_to(types.int64, _I64)
halves = _pointer_to(types.uint16, ir.IntType(16))
from_bits = _primitive(types.float32, types.uint32)(lambda b, bits: b.bitcast(bits, _F32))
to_bits = _primitive(types.uint32, types.float32)(lambda b, x: b.bitcast(x, _I32))
_from_half = _primitive(types.float32, types.uint16)(lambda b, bits: b.fpext(b.bitcast(bits, ir.HalfType()), _F32))
_to_half = _primitive(types.uint16, types.float32)(lambda b, x: b.bitcast(b.fptrunc(x, ir.HalfType()), ir.IntType(16)))
_round = _primitive(types.float32, types.float32)(lambda b, x: _call(b, "llvm.rint.f32", _F32, x))
_truncate = _primitive(types.int32, types.float32)(lambda b, x: b.fptosi(x, _I32))
yield_core = _primitive(types.int32)(lambda b: _call(b, "sched_yield", _I32))


@_primitive(types.float32, types.float32, types.float32)
def larger(builder: Any, a: Any, b: Any) -> Any:
    """A maximum that vectorises, also as a reduction. With a NaN it is either argument."""
    return _call(builder, "llvm.maxnum.f32", _F32, a, b, fastmath=("nnan", "nsz"))


@_primitive(types.int64, types.int64, types.int64)
def fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    """Add atomically, and return the value from before."""
    return builder.atomic_rmw("add", builder.inttoptr(address, _I64.as_pointer()), amount, "acq_rel")


@_primitive(types.int64, types.int64)
def acquire(builder: Any, address: Any) -> Any:
    """Read a counter, and see all that its writers did before."""
    return builder.load_atomic(builder.inttoptr(address, _I64.as_pointer()), "acquire", 8)


@_primitive(types.void, types.int64, types.int64)
def release(builder: Any, address: Any, value: Any) -> None:
    """Set a counter, so that its readers see all that was done before."""
    builder.store_atomic(value, builder.inttoptr(address, _I64.as_pointer()), "release", 8)


@_primitive(types.boolean, types.int64, types.int64, types.int64)
def replace(builder: Any, address: Any, expected: Any, value: Any) -> Any:
    """Set a counter atomically if it is as expected, and say whether it was."""
    outcome = builder.cmpxchg(builder.inttoptr(address, _I64.as_pointer()), expected, value, "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)


@_primitive(types.int64)
def now_ns(builder: Any) -> Any:
    """The monotonic clock."""
    moment = cgutils.alloca_once(builder, ir.LiteralStructType([_I64, _I64]))
    _call(builder, "clock_gettime", _I32, _I32(time.CLOCK_MONOTONIC), moment)
    seconds, nanoseconds = (builder.extract_value(builder.load(moment), field) for field in range(2))
    return builder.add(builder.mul(seconds, _I64(10**9)), nanoseconds)


@_primitive(types.void, types.int64)
def prefetch(builder: Any, address: Any) -> None:
    """Start reading a cache line. Any address will do."""
    line = builder.inttoptr(address, ir.IntType(8).as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))


@_primitive(types.void, types.int64, types.int64, types.int64)
def add_lines(builder: Any, target: Any, first: Any, second: Any) -> None:
    """Write the sums of two runs of PANEL floats."""
    line = ir.VectorType(_F32, PANEL).as_pointer()
    a, b = (builder.load(builder.inttoptr(address, line), align=4) for address in (first, second))
    builder.store(builder.fadd(a, b), builder.inttoptr(target, line), align=4)


def _call_address(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the native function at `address` with a tuple of integers and addresses."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        words = [context.cast(builder, value, kind, types.int64) for value, kind in given]
        builder.call(
            builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [_I64] * len(words)).as_pointer()), words
        )
        return context.get_dummy_value()

    return types.void(types.int64, arguments), generate


call: Any = intrinsic(_call_address)


@helper
def real(word: int) -> float:
    """A float argument from the tape."""
    return from_bits(u32(word))


@helper
def bfloat16_bits(x: float) -> int:
    """Round to nearest, ties to even."""
    bits = to_bits(x)
    return u32(bits + u32(0x7FFF) + ((bits >> u32(16)) & u32(1))) >> u32(16)


@helper
def read(address: int, index: int, kind: int) -> float:
    """An element of an array of any float type."""
    if kind == FLOAT32:
        return floats(address)[index]
    bits = halves(address)[index]
    return from_bits(u32(bits) << u32(16)) if kind == BFLOAT16 else _from_half(bits)


@helper
def write(address: int, index: int, kind: int, x: float) -> None:
    """Set an element of an array of any float type."""
    if kind == FLOAT32:
        floats(address)[index] = x
    elif kind == BFLOAT16:
        halves(address)[index] = bfloat16_bits(x)
    else:
        halves(address)[index] = _to_half(x)


@helper
def in_panel(column: int, depth: int, kind: int) -> int:
    """The index of an element in a panel, where each column keeps four bytes of consecutive depths together."""
    if kind == FLOAT32:
        return depth * PANEL + column
    return (depth >> 1) * (2 * PANEL) + 2 * column + (depth & 1)


@helper
def exp(x: float) -> float:
    """e**x for x <= 0, within 3e-7 of its value down to 1e-38, where it stays. Unlike libm's, it vectorises."""
    x = larger(x, f32(-87.0))
    whole = _round(x * f32(1.4426950408889634))
    r = x - whole * f32(0.6931471805599453)
    series = f32(1 / 120) + r * f32(1 / 720)
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * (f32(1 / 24) + r * series))))
    return series * from_bits(u32(_truncate(whole) + i32(127)) << u32(23))


@helper
def maximum(x: Any, count: int) -> float:
    """The largest of `count` floats."""
    best = f32(-3e38)
    for i in range(count):
        best = larger(best, x[i])
    return best
