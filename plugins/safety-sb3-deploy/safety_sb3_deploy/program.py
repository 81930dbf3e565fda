"""A C function as a list of loops over arrays of floats, and where those arrays live.

Every number is a float, flags and indices too. Every subscript is known here, so no input can lead outside an array.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import NamedTuple

import numpy as np

BLOCKS = 16, 4
"""`dense` computes this many outputs at a time, so that they stay in registers."""


class View(NamedTuple):
    """A tensor whose entries lie in the C array `name`, at the positions `places`. Reshaping it only changes those."""

    name: str
    places: np.ndarray


@dataclass(frozen=True)
class Tensor:
    """A C expression for each entry, as pieces of text and the views that it reads."""

    pieces: tuple[str | View, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, index: np.ndarray) -> "Tensor":
        """One that is stored."""
        return cls((View(name, np.asarray(index)),), np.shape(index))


Value = Tensor | np.ndarray
"""An array is a constant."""


class _Statement(NamedTuple):
    code: str
    writes: str
    reads: frozenset[str]


def literal(number: float) -> str:
    """The float32 nearest to a number, in C."""
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if not np.isfinite(single):
        return "NAN" if np.isnan(single) else "INFINITY" if single > 0 else "-INFINITY"
    return f"{single!s}f"


def positions(shape: Sequence[int]) -> np.ndarray:
    """Those of a tensor that is stored in order."""
    return np.arange(math.prod(shape)).reshape(shape)


class Constants:
    """The constant arrays of a file. Equal ones are stored once."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, bytes], str] = {}
        self.arrays: dict[str, np.ndarray] = {}

    def name(self, array: np.ndarray, dtype: type = np.float32) -> str:
        """Its name in C."""
        with np.errstate(over="ignore"):
            flat: np.ndarray = np.ravel(array).astype(dtype)
        name = self._names.setdefault((flat.dtype.str, flat.tobytes()), f"c{len(self._names)}")
        self.arrays[name] = flat
        return name


class Body(NamedTuple):
    """A finished function."""

    lines: list[str]
    n_floats: int
    """The size of its array `work`."""
    reads: frozenset[str]


class Program:
    """Collects the statements of one function."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._statements: list[_Statement] = []
        self._sizes: dict[str, int] = {}

    def new(self, shape: Sequence[int]) -> Tensor:
        """Room for a tensor."""
        self._sizes[name := f"t{len(self._sizes)}"] = math.prod(shape)
        return Tensor.of(name, positions(shape))

    def formula(self, code: str, *values: Value) -> Tensor:
        """`code` for each entry, with `{0}`, `{1}` and so on for the values. It is computed where it is used."""
        shape = np.broadcast_shapes(*(value.shape for value in values))
        fields = list(Formatter().parse(code))
        tensors = [self._tensor(value) for value in values]
        for i, tensor in enumerate(tensors):
            is_repeated = sum(field[1] == str(i) for field in fields) > 1 or math.prod(tensor.shape) < math.prod(shape)
            if is_repeated and len(tensor.pieces) > 1:
                tensors[i] = self.stored(tensor)
        pieces: list[str | View] = ["("]
        for text, field, *_ in fields:
            pieces += [text, *(tensors[int(field)].pieces if field else ())]
        return Tensor((*pieces, ")"), shape)

    def _tensor(self, value: Value) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if len(np.unique(value)) == 1:
            return Tensor((f"({literal(value.flat[0])})",), value.shape)
        return Tensor.of(self._constants.name(value), positions(value.shape))

    def stored(self, value: Value) -> Tensor:
        """The value as a single view, computed now if it is a formula."""
        tensor = self._tensor(value)
        return tensor if len(tensor.pieces) == 1 and isinstance(tensor.pieces[0], View) else self.copy(tensor)

    def copy(self, value: Value) -> Tensor:
        """The value in an array of its own, in order."""
        self.assign(result := self.new(value.shape), value)
        return result

    def view(self, value: Value) -> View:
        """Where the value is stored."""
        (view,) = self.stored(value).pieces
        assert isinstance(view, View)
        return view

    def moved(self, value: Value, move: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        """The value after a NumPy function that only rearranges entries."""
        name, index = self.view(value)
        return Tensor.of(name, move(index))

    def assign(self, target: Tensor, value: Value) -> None:
        """Write the value into a view. If the value has more entries, the view's are written several times in turn."""
        written, tensor = self.view(target), self._tensor(value)
        shape = np.broadcast_shapes(target.shape, tensor.shape)
        if not math.prod(shape):
            return
        views = [written, *(piece for piece in tensor.pieces if isinstance(piece, View))]
        sizes, indices = _fewest_axes([np.broadcast_to(view.places, shape) for view in views])
        reads = {view.name for view in views[1:]}

        def subscript(index: np.ndarray) -> str:
            if (terms := _affine(index)) is not None:
                return terms
            reads.add(table := self._constants.name(index, np.int32))
            return f"{table}[{_affine(positions(sizes))}]"

        entries = iter(f"{view.name}[{subscript(index)}]" for view, index in zip(views, indices, strict=True))
        loops = "".join(f"for (int i{axis} = 0; i{axis} < {n}; ++i{axis}) " for axis, n in enumerate(sizes))
        code = f"{loops}{next(entries)} = {''.join(p if isinstance(p, str) else next(entries) for p in tensor.pieces)};"
        self._statements.append(_Statement(code, written.name, frozenset(reads)))

    def folded(self, code: str, start: float, shape: Sequence[int], *values: Value) -> Tensor:
        """A tensor that begins as `start`, and becomes `code` of itself and of each entry that broadcasts onto it."""
        self.assign(result := self.new(shape), np.array(start))
        self.assign(result, self.formula(code, result, *values))
        return result

    def dense(self, rows: Value, weights: np.ndarray) -> Tensor:
        """The matrix product with constant weights."""
        (k, n), (name, index) = weights.shape, self.view(rows)
        if not np.array_equal(index, index.flat[0] + positions(index.shape)):
            name, index = self.view(self.copy(rows))
        padded = np.pad(weights, [(0, 0), (0, -n % BLOCKS[1])])
        width, n_wide = padded.shape[1], padded.shape[1] // BLOCKS[0] * BLOCKS[0]
        edges = [*range(0, n_wide, BLOCKS[0]), *range(n_wide, width, BLOCKS[1])][1:]
        packed = self._constants.name(np.concatenate([block.ravel() for block in np.split(padded, edges, 1)]))
        out = self.view(self.new((*index.shape[:-1], width)))
        code = f"dense({out.name}, {name} + {index.flat[0]}, {packed}, {index.size // k}, {k}, {width});"
        self._statements.append(_Statement(code, out.name, frozenset({name, packed, "dense"})))
        return Tensor.of(out.name, out.places[..., :n])

    def body(self, results: dict[str, Value]) -> Body:
        """The function that leaves each result in the array of that name. These may be the arrays that it reads."""
        copies = {name: self.copy(value) for name, value in results.items()}
        for name, copy in copies.items():
            self.assign(Tensor.of(name, positions(copy.shape)), copy)
        # Going backwards drops what nothing needs, and meets each array first at its last use.
        needed, last_use = set(results), dict[str, int]()
        kept: list[tuple[int, _Statement]] = []
        for i, statement in reversed(list(enumerate(self._statements))):
            if statement.writes in needed:
                kept.insert(0, (i, statement))
                needed |= statement.reads
                last_use = dict.fromkeys({statement.writes, *statement.reads}, i) | last_use
        lines, spans, size = [], dict[str, range](), 1
        for i, statement in kept:
            spans = {name: span for name, span in spans.items() if last_use[name] >= i}
            if (name := statement.writes) in self._sizes and name not in spans:
                spans[name] = _first_gap(list(spans.values()), self._sizes[name])
                lines.append(f"float *const {name} = work + {spans[name].start};")
                size = max(size, spans[name].stop)
            lines.append(statement.code)
        return Body(lines, size, frozenset(needed))


def _first_gap(taken: list[range], size: int) -> range:
    start = 0
    for span in sorted(taken, key=lambda span: span.start):
        if span.start - start >= size:
            break
        start = span.stop
    return range(start, start + size)


def _fewest_axes(indices: list[np.ndarray]) -> tuple[tuple[int, ...], list[np.ndarray]]:
    """One loop if that serves all, and otherwise one for each axis that is longer than 1."""
    flat = [np.squeeze(index.ravel()) for index in indices]
    chosen = flat if all(_affine(index) is not None for index in flat) else [np.squeeze(index) for index in indices]
    return chosen[0].shape, chosen


def _affine(index: np.ndarray) -> str | None:
    """The positions as a sum of multiples of the loops' counters, if they are one."""
    first = int(index.flat[0])
    strides = [int(index.take(1, axis).flat[0]) - first for axis in range(index.ndim)]
    if not np.array_equal(index, first + sum(s * i for s, i in zip(strides, np.indices(index.shape), strict=True))):
        return None
    terms = [f"i{axis}" if stride == 1 else f"{stride} * i{axis}" for axis, stride in enumerate(strides) if stride]
    return " + ".join(terms + [str(first)] * bool(first or not terms))
