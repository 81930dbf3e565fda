"""The tests' filters. As a program, it writes those of `make test-ros` into a folder."""

import json
import sys
from pathlib import Path

import onnx

import safety_sb3 as s3
from safety_sb3_ros.exporting import export

_BY_HAND = """
<ir_version: 9, opset_import: ["" : 18]>
wall (float[n, 1] obs, float[n] limit, float[n, 1] action)
  => (float[n, 1] safe_action, float[n, 1] value, bool[n, 1] intervened, float[n, 1] room)
<float zero = {0}, float brake = {-1}> {
    reach = Add(obs, action)
    value = Sub(limit, reach)
    passes = GreaterOrEqual(value, zero)
    intervened = Not(passes)
    safe_action = Where(passes, action, brake)
    room = Sub(limit, obs)
}"""


def by_hand(path):
    """A step passes if it ends at or below the parameter `limit`. The fallback is -1."""
    model = onnx.parser.parse_model(_BY_HAND)
    model.graph.input[1].name = model.graph.node[1].input[0] = model.graph.node[-1].input[0] = "parameter.limit"
    model.graph.output[-1].name = model.graph.node[-1].output[0] = "start.value"
    told = {"filter": {"emergency_action": None}, "parameters": {"limit": [0.3, 1.0]}}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in told.items()})
    onnx.save(model, path)
    return path


if __name__ == "__main__":
    from tests.protection.test_protect import Parking, eager

    shield = s3.protect(env := Parking(), eager, budget=1_000_000, effort=0.3, seed=0)
    print(f"protect took {env.n_steps:,} steps.")
    by_hand(Path(sys.argv[1], "wall.onnx"))
    export(shield, Path(sys.argv[1], "cart.onnx"))
