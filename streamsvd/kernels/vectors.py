"""SIMD vectors for numba, as LLVM's portable vector type, so x86-64 and Arm share the code.

The number of lanes must be known when a kernel is compiled. It travels as the length of a
tuple, which is part of numba's type signature and so works with the on-disk cache.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

Lanes = tuple[int, ...]
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


def lanes_of(count: int) -> Lanes:
    return (0,) * count


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.count))


def pointer_to(
    context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any, count: int
) -> Any:
    """Where element ``arguments[1]`` of the flattened array ``arguments[0]`` is.

    When numba checks bounds, the `count` elements from there must be within the array.
    """
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    if count and context.enable_boundscheck:
        starts = builder.sub(array.nitems, index.type(count - 1))
        cgutils.do_boundscheck(context, builder, index, starts)
    return builder.bitcast(builder.gep(array.data, [index]), pointee.as_pointer())


@intrinsic
def load(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The vector that starts at a flat `index` of a contiguous `array`."""
    vector = Vector(array.dtype, len(lanes))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointee = context.get_value_type(vector)
        address = pointer_to(context, builder, signature, arguments, pointee, vector.count)
        return builder.load(address, align=array.dtype.bitwidth // 8)

    return vector(array, index, lanes), generate


@intrinsic
def element(typing: Any, array: Any, index: Any) -> Any:
    """The number at a flat `index`, without numba's test for a negative one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        number = context.get_value_type(array.dtype)
        return builder.load(pointer_to(context, builder, signature, arguments, number, 1))

    return array.dtype(array, index), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = pointer_to(
            context, builder, signature, arguments, arguments[2].type, vector.count
        )
        builder.store(arguments[2], address, align=array.dtype.bitwidth // 8)

    return (types.void(array, index, vector), generate) if vector.dtype == array.dtype else None


@intrinsic
def zeros(typing: Any, array: Any, lanes: Any) -> Any:
    """A vector of zeros of `array`'s dtype."""
    vector = Vector(array.dtype, len(lanes))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return ir.Constant(context.get_value_type(vector), None)

    return vector(array, lanes), generate


@intrinsic
def add_scaled(typing: Any, total: Any, factor: Any, vector: Any) -> Any:
    """``total + factor * vector``, fused where the processor can. `total` may be more precise."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scalar = context.cast(builder, arguments[1], factor, vector.dtype)
        undefined = ir.Constant(arguments[2].type, ir.Undefined)
        first = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
        everywhere = ir.Constant(ir.VectorType(ir.IntType(32), vector.count), None)
        spread = builder.shuffle_vector(first, undefined, everywhere)
        product = builder.fmul(spread, arguments[2], flags=["contract"])
        if total != vector:
            product = builder.fpext(product, arguments[0].type)
        return builder.fadd(arguments[0], product, flags=["contract"])

    fits = total.count == vector.count and total.dtype.bitwidth >= vector.dtype.bitwidth
    return (total(total, factor, vector), generate) if fits else None


@intrinsic
def dot(typing: Any, first: Any, second: Any) -> Any:
    """The inner product of two vectors, added up in whatever order is quickest."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        number, flags = context.get_value_type(first.dtype), ["contract", "reassoc", "nsz"]
        products = builder.fmul(*arguments, flags=flags)
        name = f"llvm.vector.reduce.fadd.v{first.count}f{first.dtype.bitwidth}"
        kind = ir.FunctionType(number, [number, products.type])
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(function, [number(0), products], fastmath=flags)

    return (first.dtype(first, second), generate) if first == second else None


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line at a flat `index`, which may be out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = pointer_to(context, builder, signature, arguments, ir.IntType(8), 0)
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep_close, data_cache = flag(0), flag(3), flag(1)
        builder.call(function, [address, for_reading, keep_close, data_cache])

    return types.void(array, index), generate
