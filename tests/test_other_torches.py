"""A torch without the private functions of this one, and a device without float64."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import safety_sb3 as s3
from safety_sb3 import _torch
from safety_sb3.updates import mlp
from tests.toys import quick, reference


def replace_everywhere(monkeypatch, name, value):
    original = getattr(_torch, name)
    for module in [module for key, module in sys.modules.items() if key.startswith("safety_sb3.")]:
        if vars(module).get(name) is original:
            monkeypatch.setattr(module, name, value)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
@pytest.mark.parametrize("policy_kwargs", [{}, {"net_arch": [8]}], ids=["SOAP", "Adam"])
def test_the_same_is_learned_without_private_functions(monkeypatch, algorithm, policy_kwargs):
    def learned():
        model = quick("Safety", algorithm, reference(algorithm, "tensor"), policy_kwargs=policy_kwargs).learn(64)
        return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()

    usual, asked = learned(), []
    replace_everywhere(monkeypatch, "private", asked.append)
    monkeypatch.setattr(mlp, "_ACTIVATIONS", mlp._activations(SimpleNamespace()))
    np.testing.assert_allclose(learned(), usual, atol=2e-4)
    assert asked


def test_hooks_that_cannot_be_looked_for_may_be_there():
    assert [_torch.may_have_hooks(torch.nn.ReLU(), name) for name in ("_backward_hooks", "_gone")] == [False, True]


class NoFloat64(TorchDispatchMode):
    """Refuses to compute in it. The host may still hold and convert such tensors."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64 or function.__name__.startswith(("lift", "detach"))
        return result


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
@pytest.mark.parametrize("wrap", [lambda env: env, s3.TensorVecNormalize])
def test_a_device_without_float64_learns_and_filters(monkeypatch, algorithm, wrap):
    on_mps = _torch.widest_float(torch.device("mps"))
    replace_everywhere(monkeypatch, "widest_float", lambda _: on_mps)
    with NoFloat64():
        model = quick("Safety", algorithm, wrap(reference(algorithm, "tensor"))).learn(32)
        # Fewer rows would go to onnxruntime, which only a model on the CPU does.
        assert s3.ValueFilter(model, 99)(np.zeros((9, 4), np.float32), np.zeros(9))[1].all()
