"""The innermost loops of the matrix products, in LLVM's vector instructions. A tile of the result stays in registers.

BLAS would do, but it has threads of its own, is slow on thin matrices, and cannot apply an activation on the way.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

_FEATURES = config.CPU_FEATURES if config.CPU_FEATURES is not None else binding.get_host_cpu_features().flatten()
LANES, VECTORS = (16, 4) if "+avx512f" in _FEATURES else (8, 2) if "+avx" in _FEATURES else (4, 2)
"""The floats in a register, and the registers in a row of a tile."""
ROWS, DOT_ROWS = 6, 4
"""A product waits for the one before it in its register, so a tile needs ten or more to keep the processor busy."""
_REAL, _INDEX, _SMALL = ir.FloatType(), ir.IntType(64), ir.IntType(32)


def _indices(values: Any) -> ir.Constant:
    return ir.Constant(ir.VectorType(_SMALL, len(values)), list(values))


class _Vectors:
    """Writes instructions on vectors of `width` floats. With a `count`, only so many of them touch memory."""

    def __init__(self, builder: Any, width: int, count: Any = None) -> None:
        self.builder, self.width, self.type = builder, width, ir.VectorType(_REAL, width)
        self.zero, self._mask = ir.Constant(self.type, None), None
        if count is not None:
            self._mask = builder.icmp_signed("<", _indices(range(width)), self.repeat(builder.trunc(count, _SMALL)))

    def repeat(self, number: Any) -> Any:
        empty = ir.Constant(ir.VectorType(number.type, self.width), None)
        first = self.builder.insert_element(empty, number, _SMALL(0))
        return self.builder.shuffle_vector(first, empty, _indices([0] * self.width))

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name.format(f"v{self.width}f32"))
        return self.builder.call(function, arguments)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self._call("llvm.fmuladd.{}", self.type, a, b, c)

    def load(self, row: Any, column: Any) -> Any:
        place = self.builder.bitcast(self.builder.gep(row, [column]), self.type.as_pointer())
        if self._mask is None:
            return self.builder.load(place, align=4)
        return self._call("llvm.masked.load.{}.p0", self.type, place, _SMALL(4), self._mask, self.zero)

    def store(self, vector: Any, row: Any) -> None:
        place = self.builder.bitcast(row, self.type.as_pointer())
        if self._mask is None:
            self.builder.store(vector, place, align=4)
        else:
            self._call("llvm.masked.store.{}.p0", ir.VoidType(), vector, place, _SMALL(4), self._mask)

    def totals(self, count: int) -> list[Any]:
        return [cgutils.alloca_once_value(self.builder, self.zero) for _ in range(count)]

    def add_product(self, total: Any, a: Any, b: Any) -> None:
        self.builder.store(self.multiply_add(a, b, self.builder.load(total)), total)

    def add_old(self, totals: list[Any], rows: list[Any], keep: Any) -> None:
        with self.builder.if_then(self.builder.fcmp_ordered("!=", keep, _REAL(0))):
            for total, row in zip(totals, rows, strict=True):
                self.add_product(total, self.repeat(keep), self.load(row, _INDEX(0)))


def _rows(builder: Any, address: Any, stride: Any, left: Any, count: int = ROWS) -> list[Any]:
    """Pointers to `count` rows. If fewer are `left`, the last is repeated, so that its result is written twice."""
    first, last = builder.inttoptr(address, _REAL.as_pointer()), builder.sub(left, _INDEX(1))
    numbers = [builder.select(builder.icmp_signed("<", last, _INDEX(i)), last, _INDEX(i)) for i in range(count)]
    return [builder.gep(first, [builder.mul(number, stride)]) for number in numbers]


def _product_tile(width: int, is_partial: bool) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        a, a_row, a_column, b, b_row, c, c_row, m, n, k, bias, gate, keep, floor = arguments
        vectors = _Vectors(builder, width, n if is_partial else None)
        totals, factors, results = vectors.totals(ROWS), _rows(builder, a, a_row, m), _rows(builder, c, c_row, m)
        with builder.if_then(cgutils.is_not_null(builder, bias)):
            for total, own in zip(totals, _rows(builder, bias, _INDEX(1), m), strict=True):
                builder.store(vectors.repeat(builder.load(own)), total)
        vectors.add_old(totals, results, keep)
        with cgutils.for_range(builder, k) as loop:
            row = vectors.load(builder.inttoptr(b, _REAL.as_pointer()), builder.mul(loop.index, b_row))
            for total, own in zip(totals, factors, strict=True):
                factor = builder.load(builder.gep(own, [builder.mul(loop.index, a_column)]))
                vectors.add_product(total, vectors.repeat(factor), row)
        with builder.if_then(cgutils.is_not_null(builder, gate)):
            for total, own in zip(totals, _rows(builder, gate, c_row, m), strict=True):
                is_shut = builder.fcmp_ordered("<=", vectors.load(own, _INDEX(0)), vectors.zero)
                builder.store(builder.select(is_shut, vectors.zero, builder.load(total)), total)
        for total, result in zip(totals, results, strict=True):
            value, lowest = builder.load(total), vectors.repeat(floor)
            vectors.store(builder.select(builder.fcmp_ordered("<", value, lowest), lowest, value), result)

    @intrinsic
    def tile(_context, a, a_row, a_column, b, b_row, c, c_row, m, n, k, bias, gate, keep, floor):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        return types.void(*[types.int64] * 12, types.float32, types.float32), generate

    return tile


wide_tile, last_tile = _product_tile(LANES * VECTORS, False), _product_tile(LANES, True)
"""The first `ROWS` rows of `products.multiply`: a whole tile's columns, or at most one register's."""


def _generate_dots(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
    a, a_row, b, b_row, c, c_row, m, n, k, keep = arguments
    whole, rest = _Vectors(builder, LANES), builder.srem(k, _INDEX(LANES))
    lefts, rights = _rows(builder, a, a_row, m, DOT_ROWS), _rows(builder, b, b_row, n, VECTORS)
    totals, end = whole.totals(DOT_ROWS * VECTORS), builder.sub(k, rest)

    def add_products(vectors: _Vectors, column: Any) -> None:
        xs, ys = ([vectors.load(row, column) for row in rows] for rows in (lefts, rights))
        for i, total in enumerate(totals):
            vectors.add_product(total, xs[i // VECTORS], ys[i % VECTORS])

    with cgutils.for_range_slice(builder, _INDEX(0), end, _INDEX(LANES)) as (column, _):
        add_products(whole, column)
    with builder.if_then(cgutils.is_not_null(builder, rest)):
        add_products(_Vectors(builder, LANES, rest), end)
    # Adding neighbours in pairs of registers, again and again, leaves each register's sum in a lane of its own.
    sums, halves = [builder.load(total) for total in totals], [_indices(range(i, 2 * LANES, 2)) for i in (0, 1)]
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [builder.fadd(*(builder.shuffle_vector(x, y, half) for half in halves)) for x, y in pairs]
    short, results = _Vectors(builder, VECTORS), _rows(builder, c, c_row, m, DOT_ROWS)
    rows = short.totals(DOT_ROWS)
    for i, row in enumerate(rows):
        register, lane = divmod(i * VECTORS, LANES)
        builder.store(builder.shuffle_vector(sums[register], whole.zero, _indices(range(lane, lane + VECTORS))), row)
    # On some processors a store with a mask takes as long as the rest of a small tile.
    with builder.if_else(builder.icmp_signed("<", n, _INDEX(VECTORS))) as branches:
        for branch, count in zip(branches, (n, None), strict=True):
            with branch:
                (vectors := _Vectors(builder, VECTORS, count)).add_old(rows, results, keep)
                for row, result in zip(rows, results, strict=True):
                    vectors.store(builder.load(row), result)


@intrinsic
def dots_tile(_context, a, a_row, b, b_row, c, c_row, m, n, k, keep):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201
    """The first `DOT_ROWS` rows and `VECTORS` columns of `products.dots`."""
    return types.void(*[types.int64] * 9, types.float32), _generate_dots
