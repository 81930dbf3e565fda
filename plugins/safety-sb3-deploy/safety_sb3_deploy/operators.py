"""ONNX's operators, as statements of a `Program`."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import safety_sb3 as s3
from safety_sb3_deploy.program import Program, Tensor, Value, literal


def _flag(condition: str) -> str:
    return f"{condition} ? 1.0f : 0.0f"


# `lower` and `higher` keep a NaN, as torch does. C's fminf and fmaxf would drop it, and so pass a broken value.
_FOR_EACH_ENTRY = {
    "Abs": "fabsf({0})",
    "Add": "{0} + {1}",
    "And": "{0} * {1}",
    "Ceil": "ceilf({0})",
    "Cos": "cosf({0})",
    "Div": "{0} / {1}",
    "Equal": _flag("{0} == {1}"),
    "Erf": "erff({0})",
    "Exp": "expf({0})",
    "Floor": "floorf({0})",
    "Greater": _flag("{0} > {1}"),
    "GreaterOrEqual": _flag("{0} >= {1}"),
    "IsNaN": _flag("isnan({0})"),
    "Less": _flag("{0} < {1}"),
    "LessOrEqual": _flag("{0} <= {1}"),
    "Log": "logf({0})",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "Not": "1.0f - {0}",
    "Or": "higher({0}, {1})",
    "Pow": "powf({0}, {1})",
    "Reciprocal": "1.0f / {0}",
    "Relu": "higher({0}, 0.0f)",
    "Round": "rintf({0})",
    "Sigmoid": "sigmoid({0})",
    "Sign": "{0} > 0.0f ? 1.0f : {0} < 0.0f ? -1.0f : 0.0f",
    "Sin": "sinf({0})",
    "Sinh": "sinhf({0})",
    "Softplus": "{0} > 20.0f ? {0} : log1pf(expf({0}))",
    "Sqrt": "sqrtf({0})",
    "Sub": "{0} - {1}",
    "Tanh": "tanhf({0})",
    "Where": "choose({0}, {1}, {2})",
}
_MOVES = {"Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"}
_MOVES |= {"Unsqueeze"}
_FOLDS = {"Min": ("lower({0}, {1})", math.inf), "Max": ("higher({0}, {1})", -math.inf), "Sum": ("{0} + {1}", 0.0)}
_FRACTIONS = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE


def _unsupported(what: str) -> s3.ContractError:
    return s3.ContractError(
        f"The filter's networks use {what}, which export_c cannot write. It takes multilayer perceptrons. Use "
        "export_onnx for this model, or call refine(model, env, width=32), which fits such networks in its place."
    )


def _constant(value: Value, what: str) -> np.ndarray:
    if isinstance(value, Tensor):
        raise _unsupported(f"{what} that depends on the input")
    return value


def _reduce(kind: str, p: Program, x: Value, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    every = range(0 if noop_with_empty_axes else len(x.shape))
    over = tuple(int(axis) % len(x.shape) for axis in (every if axes is None or not np.size(axes) else np.ravel(axes)))
    result = p.folded(*_FOLDS[kind], [1 if axis in over else n for axis, n in enumerate(x.shape)], x)
    return result if keepdims else p.moved(result, lambda index: index.squeeze(over))


def _mean(p: Program, x: Value, *axes: Any, **settings: Any) -> Tensor:
    total = _reduce("Sum", p, x, *axes, **settings)
    return p.formula("{0} / {1}", total, np.array(math.prod(x.shape) / math.prod(total.shape)))


def _log_sum_exp(p: Program, x: Value, axes: Any = None, **settings: Any) -> Tensor:
    top = _reduce("Max", p, x := p.stored(x), axes)
    total = _reduce("Sum", p, p.formula("expf({0} - {1})", x, top), axes, **settings)
    return p.formula("{0} + logf({1})", p.moved(top, lambda index: index.reshape(total.shape)), total)


def _softmax(code: str, p: Program, x: Value, axis: int = -1) -> Tensor:
    return p.formula(code, x := p.stored(x), _log_sum_exp(p, x, axis))


def _layer_norm(p: Program, x: Value, scale: Value, bias: Value | None = None, **settings: Any) -> Tensor:
    axes = range(settings.get("axis", -1) % len(x.shape), len(x.shape))
    offsets = p.stored(p.formula("{0} - {1}", x := p.stored(x), _mean(p, x, axes)))
    variance, epsilon = _mean(p, p.formula("{0} * {0}", offsets), axes), np.array(settings.get("epsilon", 1e-5))
    spread = p.formula("sqrtf({0} + {1})", variance, epsilon)
    return p.formula("{0} / {1} * {2} + {3}", offsets, spread, scale, np.array(0) if bias is None else bias)


def _along(axis: int, shape: tuple[int, ...]) -> np.ndarray:
    """The numbers of the entries along one axis."""
    return np.indices(shape, sparse=True)[axis]


def _first(kind: str, p: Program, x: Value, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    """Where the extreme is. As in torch, a NaN counts as one."""
    extreme = _reduce(kind, p, x := p.stored(x), axis)
    code = "{0} == {1} || isnan({0}) ? {2} : " + ("-1.0f" if select_last_index else "INFINITY")
    places = p.formula(code, x, extreme, _along(axis, x.shape))
    return _reduce("Max" if select_last_index else "Min", p, places, axis, keepdims)


def _gather_elements(p: Program, data: Value, indices: Value, axis: int = 0) -> Tensor:
    """It compares the index with every place, so that no subscript depends on the input."""
    axis, n = axis % len(data.shape), data.shape[axis]
    used = tuple(slice(None if i == axis else size) for i, size in enumerate(indices.shape))
    choices = p.moved(data, lambda index: index[used][None].swapaxes(0, axis + 1))
    code = f"{{1}} == {{2}} || {{1}} + {literal(n)} == {{2}} ? {{3}} : {{0}}"
    return p.folded(code, math.nan, indices.shape, indices, _along(0, choices.shape), choices)


def _concat(p: Program, *values: Value, axis: int) -> Tensor:
    shape, edges = list(values[0].shape), np.cumsum([value.shape[axis] for value in values])
    shape[axis] = int(edges[-1])
    name, index = p.view(result := p.new(shape))
    for value, part in zip(values, np.split(index, edges[:-1], axis), strict=True):
        p.assign(Tensor.of(name, part), value)
    return result


def _matmul(p: Program, rows: Value, weights: Value) -> Tensor:
    if (matrix := _constant(weights, "a weight matrix")).ndim != 2:
        raise _unsupported("a product with a stack of matrices")
    return p.dense(rows, matrix)


def _gemm(p: Program, a: Value, b: Value, c: Value | None = None, **settings: Any) -> Tensor:
    weights = _constant(b, "a weight matrix") * settings.get("alpha", 1)
    rows = p.moved(a, np.transpose) if settings.get("transA") else a
    product, beta = p.dense(rows, weights.T if settings.get("transB") else weights), settings.get("beta", 1)
    return product if c is None else p.formula("{0} + {1}" + f" * {literal(beta)}" * (beta != 1), product, c)


def _clip(p: Program, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else p.formula("higher({0}, {1})", x, low)
    return x if high is None else p.formula("lower({0}, {1})", x, high)


def _cast(p: Program, x: Value, to: int, **_: Any) -> Value:
    if to == onnx.TensorProto.BOOL:
        return p.formula(_flag("{0} != 0.0f"), x)
    return x if to in _FRACTIONS else p.formula("truncf({0})", x)


def _is_inf(p: Program, x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    sides = ["{0} == -INFINITY"] * detect_negative + ["{0} == INFINITY"] * detect_positive
    return p.formula(_flag(" || ".join(sides) or "0"), x)


def _gelu(p: Program, x: Value, approximate: bytes = b"none") -> Tensor:
    exact, rough = "erff(0.70710678f * {0})", "tanhf(0.79788456f * ({0} + 0.044715f * {0} * {0} * {0}))"
    return p.formula(f"0.5f * {{0}} * (1.0f + {exact if approximate == b'none' else rough})", x)


def _of_several(kind: str, p: Program, *values: Value) -> Value:
    return reduce(partial(p.formula, _FOLDS[kind][0]), values)


_OTHERS: dict[str, Callable[..., Value]] = {
    **{kind: partial(_of_several, kind) for kind in _FOLDS},
    **{f"Reduce{kind}": partial(_reduce, kind) for kind in _FOLDS},
    "ArgMax": partial(_first, "Max"),
    "ArgMin": partial(_first, "Min"),
    "Cast": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "Elu": lambda p, x, alpha=1.0: p.formula("{0} > 0.0f ? {0} : {1} * expm1f({0})", x, np.array(alpha)),
    "GatherElements": _gather_elements,
    "Gelu": _gelu,
    "Gemm": _gemm,
    "IsInf": _is_inf,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda p, x, alpha=0.01: p.formula("{0} > 0.0f ? {0} : {1} * {0}", x, np.array(alpha)),
    "LogSoftmax": partial(_softmax, "{0} - {1}"),
    "MatMul": _matmul,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMean": _mean,
    "Softmax": partial(_softmax, "expf({0} - {1})"),
}


def translate(model: onnx.ModelProto, p: Program, inputs: dict[str, Value]) -> dict[str, Value]:
    """The graph's outputs, as values of the program."""
    graph, opsets = model.graph, {one.domain: one.version for one in model.opset_import}
    values: dict[str, Any] = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer} | inputs
    uses = [name for node in graph.node for name in node.input] + [one.name for one in graph.output]
    kinds = {one.name: one.type.tensor_type.elem_type for one in (*graph.value_info, *graph.output)}
    for node in graph.node:
        if node.op_type == "Div" and kinds.get(node.output[0], _FRACTIONS[0]) not in _FRACTIONS:
            raise _unsupported("a division of whole numbers")
        results = _results(node, [values[name] if name else None for name in node.input], p, opsets)
        if any(node.output[len(results) :]):
            raise _unsupported(f"the further outputs of {node.op_type}")
        for name, value in zip(node.output, results, strict=False):
            values[name] = p.stored(value) if isinstance(value, Tensor) and uses.count(name) > 1 else value
    return {one.name: values[one.name] for one in graph.output}


def _results(node: onnx.NodeProto, given: list[Any], p: Program, opsets: dict[str, int]) -> list[Value]:
    def evaluated(*arrays: Any) -> list[Any]:
        # One name may stand twice among the inputs, so they are named by their places.
        twin = onnx.NodeProto()
        twin.CopyFrom(node)
        twin.input[:] = [name and f"in{i}" for i, name in enumerate(node.input)]
        feed = {name: array for name, array in zip(twin.input, arrays, strict=True) if name}
        return [np.asarray(one) for one in ReferenceEvaluator(twin, opsets=opsets).run(None, feed)]

    if (op := node.op_type) == "Shape":
        return evaluated(np.empty(given[0].shape))
    if not any(isinstance(value, Tensor) for value in given) and not op.startswith(("Random", "Bernoulli")):
        return evaluated(*given)
    if op in _MOVES:
        name, index = p.view(given[0])
        settings = [value if value is None else _constant(value, f"a {op}") for value in given[1:]]
        return [Tensor.of(name, moved) for moved in evaluated(index, *settings)]
    if op in _FOR_EACH_ENTRY:
        return [p.formula(_FOR_EACH_ENTRY[op], *given)]
    if op not in _OTHERS:
        raise _unsupported(f"the operator {op}")
    return [_OTHERS[op](p, *given, **{one.name: onnx.helper.get_attribute_value(one) for one in node.attribute})]
