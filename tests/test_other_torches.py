"""A torch without the private functions of this one, a device without float64, and float64 as the default."""

import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import safety_sb3 as s3
from safety_sb3 import _torch, kernels
from safety_sb3.shield.quick import FEW
from tests.toys import quick, reference


def replace_everywhere(monkeypatch, name, value):
    original = getattr(_torch, name)
    for module in [module for key, module in sys.modules.items() if key.startswith("safety_sb3.")]:
        if vars(module).get(name) is original:
            monkeypatch.setattr(module, name, value)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_the_same_is_learned_without_private_functions(monkeypatch, algorithm):
    def learned():
        model = quick("Safety", algorithm, reference(algorithm, "tensor")).learn(64)
        return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()

    usual, asked = learned(), []
    replace_everywhere(monkeypatch, "private", asked.append)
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
        assert s3.ValueFilter(model, 99)(np.zeros((FEW + 1, 4), np.float32), np.zeros(FEW + 1))[1].all()


@pytest.fixture
def _restored_default_dtype():
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("_restored_default_dtype")
@pytest.mark.parametrize(
    ("prefix", "kind", "first_compiled", "settings"),
    [
        ("Safety", "numpy", 4, {}),
        ("ReachAvoid", "tensor", np.inf, {"history": 2}),
        ("Cumulative", "numpy", np.inf, {"policy_kwargs": {"activation_fn": torch.nn.SiLU}}),
    ],
)
def test_the_default_dtype_changes_nothing(family, prefix, kind, first_compiled, settings, monkeypatch, tmp_path):
    def learned(when_built, when_trained):
        torch.set_default_dtype(when_built)
        model = quick(prefix, family, reference(family, kind), **settings)
        torch.set_default_dtype(when_trained)
        model.learn(192).save(tmp_path / "model")
        loaded = [load(tmp_path / "model", reference(family, kind)).learn(64) for load in (s3.load, type(model).load)]
        assert torch.get_default_dtype() is when_trained
        obs = np.full(4, 0.5)
        return [(one.policy.state_dict(), one.value(obs), one.predict(obs, deterministic=True)[0]) for one in loaded]

    monkeypatch.setattr(kernels, "FIRST_STEP", first_compiled)
    usual = learned(torch.float32, torch.float32)
    for when_built in (torch.float32, torch.float64):
        torch.testing.assert_close(learned(when_built, torch.float64), usual, atol=1e-5, rtol=1e-5)
