"""A vector of float32 lanes for Numba, whose own vectoriser fails on these loops.

Pointers are typed, and `uint16` stands for bfloat16. A kernel learns its storage type from the type of an argument
called `like`. A `count` limits a load or a store to the first lanes, and may exceed their number.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
AVX512 = {"+avx512f", "+avx512bw", "+avx512vl"} <= _FEATURES
HAS_BF16 = AVX512 and "+avx512bf16" in _FEATURES
LANES = 16 if AVX512 else 8

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS, WORDS, HALVES = (ir.VectorType(lane, LANES) for lane in (ir.FloatType(), I32, I16))


class Lanes(types.Type):
    def __init__(self, lane: str) -> None:
        super().__init__(f"{lane}x{LANES}")


vector, mask = Lanes("float32"), Lanes("bool")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, FLOATS if kind == vector else ir.VectorType(ir.IntType(1), LANES))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(order)), order))


def broadcast(builder: Any, value: Any) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined), value, I32(0))
    return shuffle(builder, single, single, [0] * LANES)


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def request(builder: Any, place: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(place, I8.as_pointer()), I32(0), I32(3), I32(1))


def lanes_at(builder: Any, pointer: Any, index: Any, lane: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), ir.VectorType(lane, LANES).as_pointer())


def _transfer(builder: Any, place: Any, lane: Any, count: Any, value: Any = None) -> Any:
    """Load the first `count` lanes at `place`, with zeros after them, or store those of `value`."""
    kind = ir.VectorType(lane, LANES)
    suffix = f"v{LANES}{lane.intrinsic_name}.p0"

    def masked() -> Any:
        limit = broadcast(builder, builder.trunc(count, I32))
        wanted = builder.icmp_signed("<", ir.Constant(WORDS, list(range(LANES))), limit)
        if value is None:
            return call(builder, f"llvm.masked.load.{suffix}", kind, place, I32(1), wanted, ir.Constant(kind, None))
        return call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), value, place, I32(1), wanted)

    if AVX512:
        return masked()
    # Elsewhere a masked access is slow, so only the last vector of a row pays for it.
    result = cgutils.alloca_once(builder, kind)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            if value is None:
                builder.store(builder.load(place, align=1), result)
            else:
                builder.store(value, place, align=1)
        with part:
            loaded = masked()
            if value is None:
                builder.store(loaded, result)
    return builder.load(result)


def _widen(builder: Any, value: Any) -> Any:
    if value.type == FLOATS:
        return value
    if value.type == HALVES:
        return builder.bitcast(builder.shl(builder.zext(value, WORDS), ir.Constant(WORDS, 16)), FLOATS)
    return builder.uitofp(value, FLOATS)


def _narrow(builder: Any, value: Any, lane: Any) -> Any:
    if lane == I16:
        assert HAS_BF16
        return call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", HALVES, value)
    if lane == I8:
        return builder.trunc(builder.fptosi(value, WORDS), ir.VectorType(I8, LANES))
    return value


def _lane(pointer: Any) -> Any:
    return {types.uint8: I8, types.uint16: I16, types.float32: ir.FloatType()}[pointer.dtype]


def read(builder: Any, kind: Any, pointer: Any, index: Any, count: Any) -> Any:
    lane = _lane(kind)
    return _widen(builder, _transfer(builder, lanes_at(builder, pointer, index, lane), lane, count))


def write(builder: Any, kind: Any, pointer: Any, index: Any, count: Any, value: Any) -> Any:
    lane = _lane(kind)
    stored = _narrow(builder, value, lane)
    _transfer(builder, lanes_at(builder, pointer, index, lane), lane, count, stored)
    return _widen(builder, stored)


def _vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    return [
        value if isinstance(kind, Lanes) else broadcast(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _lanewise(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """An intrinsic that takes a scalar wherever it takes a vector."""
    return result(*arguments), lambda context, builder, signature, values: emit(
        builder, *_vectors(context, builder, signature.args, values)
    )


def _define(symbol: Any, result: Any, emit: Callable[..., Any]) -> None:
    @type_callable(symbol)
    def typer(context: Any) -> Any:
        return lambda a, b: result if isinstance(a, Lanes) else None

    lower = _lanewise(result, (), emit)[1]
    lower_builtin(symbol, Lanes, Lanes)(lower)
    lower_builtin(symbol, Lanes, types.Number)(lower)


for _symbols, _emit in [
    ((operator.add, operator.iadd), ir.IRBuilder.fadd),
    ((operator.sub,), ir.IRBuilder.fsub),
    ((operator.mul, operator.imul), ir.IRBuilder.fmul),
    ((operator.truediv,), ir.IRBuilder.fdiv),
]:
    for _symbol in _symbols:
        _define(_symbol, vector, _emit)
for _symbol, _sign in [(operator.lt, "<"), (operator.le, "<="), (operator.gt, ">"), (operator.ge, ">=")]:
    _define(_symbol, mask, lambda builder, a, b, sign=_sign: builder.fcmp_ordered(sign, a, b))
_define(operator.ne, mask, lambda builder, a, b: builder.fcmp_unordered("!=", a, b))
_define(operator.or_, mask, ir.IRBuilder.or_)


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    return _lanewise(vector, (value,), lambda builder, value: value)


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise(vector, (a, b, c), multiply_add)


@intrinsic
def where(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    return _lanewise(vector, (condition, a, b), ir.IRBuilder.select)


@intrinsic
def clamp(typing: Any, value: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN."""

    def emit(builder: Any, value: Any, low: Any, high: Any) -> Any:
        value = builder.select(builder.fcmp_ordered(">", low, value), low, value)
        return builder.select(builder.fcmp_ordered("<", high, value), high, value)

    return _lanewise(vector, (value, low, high), emit)


@intrinsic
def inside(typing: Any, value: Any, low: Any, high: Any) -> Any:
    """Strictly between the bounds, or NaN."""

    def emit(builder: Any, value: Any, low: Any, high: Any) -> Any:
        return builder.and_(builder.fcmp_unordered(">", value, low), builder.fcmp_unordered("<", value, high))

    return _lanewise(mask, (value, low, high), emit)


@intrinsic
def shift_to_exponent(typing: Any, value: Any) -> Any:
    """The float whose exponent field is the lowest bits of `value`."""

    def emit(builder: Any, value: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(value, WORDS), ir.Constant(WORDS, 23)), FLOATS)

    return _lanewise(vector, (value,), emit)


@intrinsic
def load(typing: Any, pointer: Any, index: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return read(builder, pointer, *values)

    return vector(pointer, types.int64, types.int64), emit


@intrinsic
def store(typing: Any, pointer: Any, index: Any, count: Any, value: Any) -> Any:
    """Returns the value as it was stored, after rounding."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return write(builder, pointer, *values)

    return vector(pointer, types.int64, types.int64, vector), emit


@intrinsic
def accumulate(typing: Any, totals: Any, index: Any, value: Any) -> Any:
    """Add a whole vector to float64 totals."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        place = lanes_at(builder, values[0], values[1], ir.DoubleType())
        before = builder.load(place, align=8)
        builder.store(builder.fadd(before, builder.fpext(values[2], before.type)), place, align=8)

    return types.void(totals, types.int64, vector), emit


@intrinsic
def prefetch(typing: Any, pointer: Any, index: Any) -> Any:
    """A hint, which may point anywhere."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        request(builder, builder.gep(values[0], [values[1]]))

    return types.void(pointer, types.int64), emit


@intrinsic
def at(typing: Any, address: Any, like: Any) -> Any:
    """A pointer to values of the type of `like`, from an address or from another pointer."""
    result = types.CPointer(like)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convert = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return convert(values[0], context.get_value_type(result))

    return result(address, like), emit


def record_reader(dtype: Any) -> Any:
    """An intrinsic that gives the record at an address, which Python passes far more quickly than the record."""
    record = from_dtype(dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(record))

    return intrinsic(lambda typing, address: (record(types.int64), emit))


@intrinsic
def skip(typing: Any, pointer: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return pointer(pointer, types.int64), emit


@intrinsic
def given(typing: Any, pointer: Any) -> Any:
    """Whether the pointer is not null."""
    return types.boolean(pointer), lambda context, builder, signature, values: cgutils.is_not_null(builder, values[0])


@intrinsic
def clear(typing: Any, pointer: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        cgutils.memset(builder, values[0], builder.mul(values[1], I64(pointer.dtype.bitwidth // 8)), 0)

    return types.void(pointer, types.int64), emit


@intrinsic
def per_word(typing: Any, like: Any) -> Any:
    """How many values of this type fill 32 bits."""
    return types.int64(like), lambda context, builder, signature, values: I64(32 // like.bitwidth)
