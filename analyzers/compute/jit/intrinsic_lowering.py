"""Teaches Numba the functions of `intrinsics.py`, each as a few LLVM instructions. Importing this registers them."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from tfdebug.analyzers.compute.jit import intrinsics
from tfdebug.analyzers.compute.jit.intrinsics import LANES

_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_INT32 = ir.IntType(32)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("tfdebug.Vector")
register_model(_VectorType)(lambda manager, vector: models.PrimitiveModel(manager, vector, _DOUBLES))

_Emit = Callable[..., Any]


def _lowers(function: Callable[..., Any], result_type: Callable[..., Any]) -> Callable[[_Emit], _Emit]:
    """Registers what a call compiles to. It is given a builder and the arguments, an array as its data's address."""

    def register(emit: _Emit) -> _Emit:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = [
                context.make_array(kind)(context, builder, arg).data if isinstance(kind, types.Array) else arg
                for kind, arg in zip(signature.args, args, strict=True)
            ]
            return emit(builder, *values) or context.get_dummy_value()

        type_callable(function)(lambda _: result_type)
        lower_builtin(function, types.VarArg(types.Any))(lower)
        return emit

    return register


def _width(kind: Any) -> int:
    return 32 if kind == ir.FloatType() else 64 if kind == ir.DoubleType() else kind.width


def _float_type(width: int) -> Any:
    return ir.DoubleType() if width == 64 else ir.FloatType()


def _value_type(element: Any) -> Any:
    return types.float64 if element.bitwidth == 64 else types.float32


def _pointer(builder: Any, data: Any, at: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(data, [at]), kind.as_pointer())


@_lowers(intrinsics.value_of, _value_type)
def _value_of(builder: Any, element: Any) -> Any:
    if _width(element.type) == 16:
        element = builder.shl(builder.zext(element, _INT32), _INT32(16))
    return builder.bitcast(element, _float_type(_width(element.type)))


@_lowers(intrinsics.pattern_of, lambda element: types.Integer.from_bitwidth(element.bitwidth, signed=False))
@_lowers(intrinsics.signed, lambda pattern: types.Integer.from_bitwidth(pattern.bitwidth, signed=True))
def _as_integer(builder: Any, element: Any) -> Any:
    return builder.bitcast(element, ir.IntType(_width(element.type)))


@_lowers(intrinsics.load_word, lambda array, at: types.uint64)
def _load_word(builder: Any, data: Any, at: Any) -> Any:
    return builder.load(_pointer(builder, data, at, ir.IntType(64)), align=1)


@_lowers(intrinsics.load_pair, lambda array, at: types.UniTuple(_value_type(array.dtype), 2))
def _load_pair(builder: Any, data: Any, at: Any) -> Any:
    if _width(data.type.pointee) == 16:
        both = builder.load(_pointer(builder, data, at, _INT32), align=1)
        elements = [builder.shl(both, _INT32(16)), builder.and_(both, _INT32(-(2**16)))]
    else:
        elements = [builder.load(builder.gep(data, [index])) for index in (at, builder.add(at, at.type(1)))]
    return cgutils.pack_array(builder, [_value_of(builder, element) for element in elements])


@_lowers(intrinsics.load_vector, lambda array, at, scale: _VECTOR)
def _load_vector(builder: Any, data: Any, at: Any, scale: Any) -> Any:
    width = _width(data.type.pointee)
    stored = builder.load(_pointer(builder, data, at, ir.VectorType(ir.IntType(width), LANES)), align=1)
    if width == 16:  # zeros go below each pattern, in one shuffle
        order = [index for lane in range(LANES) for index in (lane, LANES + lane)]
        stored = builder.shuffle_vector(stored.type(None), stored, ir.VectorType(_INT32, 2 * LANES)(order))
    values = builder.bitcast(stored, ir.VectorType(_float_type(width), LANES))
    first = builder.insert_element(_DOUBLES(None), scale, _INT32(0))
    scales = builder.shuffle_vector(first, first, ir.VectorType(_INT32, LANES)(None))
    return builder.fmul(builder.fpext(values, _DOUBLES), scales)


@_lowers(intrinsics.store_vector, lambda array, at, vector: types.none)
def _store_vector(builder: Any, data: Any, at: Any, vector: Any) -> None:
    builder.store(vector, _pointer(builder, data, at, _DOUBLES), align=1)


@_lowers(intrinsics.zero_vector, lambda: _VECTOR)
def _zero_vector(_: Any) -> Any:
    return _DOUBLES(None)


@_lowers(intrinsics.add_products, lambda total, x, y: _VECTOR)
def _add_products(builder: Any, total: Any, x: Any, y: Any) -> Any:
    name = f"llvm.fmuladd.v{LANES}f64"
    declared = builder.module.globals.get(name)
    fused = declared or ir.Function(builder.module, ir.FunctionType(_DOUBLES, [_DOUBLES] * 3), name)
    return builder.call(fused, [x, y, total])


@_lowers(intrinsics.sum_of, lambda vector: types.float64)
def _sum_of(builder: Any, vector: Any) -> Any:
    a, b, c, d = (builder.extract_element(vector, _INT32(lane)) for lane in range(LANES))
    return builder.fadd(builder.fadd(a, c), builder.fadd(b, d))
