"""Each operator in C, against onnx's reference implementation."""

import ctypes

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from scipy.special import expit

from safety_sb3_deploy.operators import _FOR_EACH_ENTRY, translate
from safety_sb3_deploy.program import BLOCKS, Constants, Program, Tensor, positions
from safety_sb3_deploy.text import render
from tests import machines

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(0, 2, (2, 3, 4)).round(1))
X[1, 1, :3] = np.nan, np.inf, -np.inf
CONSTANTS = {
    "w": np.float32(RNG.normal(size=(4, 23))),
    "v": np.float32([0.5, 0, -1, 2]),
    "one": np.float32(1),
    "last": np.array([-1]),
    "rows": np.array([6, 4]),
    "mixed": np.array([2, 0, 0, 1]),
}
UNARY = [op for op, code in _FOR_EACH_ENTRY.items() if "{1}" not in code and op != "Not"]
GRAPHS = [
    *(f"y = {op}(x)" for op in (*UNARY, "IsInf", "Elu", "LeakyRelu", "Gelu")),
    *(f"y = {op}(x, v)" for op in ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Equal", "Less", "GreaterOrEqual")),
    *(f"y = {op}<keepdims=0>(x, last)" for op in ("ReduceMin", "ReduceMax", "ReduceSum", "ReduceMean")),
    *(f"a = Tanh(x)\ny = {op}<axis=1>(a)" for op in ("Softmax", "LogSoftmax", "ArgMin", "ArgMax")),
    'y = Gelu<approximate="tanh">(x)',
    "y = IsInf<detect_negative=0>(x)",
    'y = Clip(x, "", one)',
    "y = MatMul(x, w)",
    "y = LayerNormalization(x, v, v)",
    "a = Greater(x, v)\nb = Not(a)\nc = LessOrEqual(x, one)\nd = Or(a, c)\ne = And(b, d)\ny = Where(e, x, v)",
    "a = Reshape(x, rows)\nb = Transpose(a)\nc = Gemm<transA=1, alpha=2.0, beta=3.0>(b, w, one)\ny = Neg(c)",
    "a = Gather<axis=1>(x, mixed)\nb = Abs(x)\ny = Concat<axis=1>(a, b, x)",
    "a = ArgMax<axis=1>(x)\ny = GatherElements<axis=1>(x, a)",
]


def in_c(model, x, folder):
    constants = Constants()
    y = translate(model, program := Program(constants), {"x": Tensor.of("obs", positions(x.shape))})["y"]
    body = program.body({"safe_action": y, "value": Tensor.of("action", positions([1]))})
    start = Program(constants).body({"value": np.zeros(1)})
    used = {name: array for name, array in constants.arrays.items() if name in body.reads}
    fields = {"step": body, "start": start, "code": "".join(body.lines), "constants": used, "blocks": BLOCKS}
    fields |= {"first_action": [], "filter": {"emergency_action": []}, "n_memory": 0}
    (folder / "f.c").write_text(
        render("filter.c", **fields, mark="", declared="", parameters=[], prefix="f", PREFIX="F")
    )
    state = "typedef struct { float value, last_action[1]; int intervened, n_blind, must_stop; } f_state;"
    (folder / "f.h").write_text(f"#define F_START_LEVEL 0\n{state}")
    machines.run("cc", "-std=c99", "-shared", "-fPIC", folder / "f.c", "-o", folder / "f.so", "-lm")
    arrays = np.zeros(5, np.float32), x, x, np.zeros(y.shape, np.float32)
    ctypes.CDLL(folder / "f.so").f_step(*(array.ctypes for array in arrays))
    return arrays[-1]


def model_of(nodes, x):
    head = f'<ir_version: 10, opset_import: ["": 20]> g (float{list(x.shape)} x) => (float[] y)'
    model = onnx.parser.parse_model(f"{head} {{ {nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in CONSTANTS.items())
    return model


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("nodes", GRAPHS)
def test_it_is_onnxs(nodes, tmp_path):
    # torch's sign of NaN is 0.
    x = np.nan_to_num(X) if "Sign" in nodes else X
    (wanted,) = ReferenceEvaluator(model := model_of(nodes, x)).run(None, {"x": x})
    np.testing.assert_allclose(in_c(model, x, tmp_path), np.float32(wanted), 2e-5, 2e-6, strict=True)


def test_the_sigmoid_is_right_to_the_last_digits(tmp_path):
    x = np.float32([*np.linspace(-100, 100, 20_001), 3e38, -3e38, 1e-44])
    np.testing.assert_allclose(in_c(model_of("y = Sigmoid(x)", x), x, tmp_path), expit(np.float64(x)), 5e-7, 1e-34)
