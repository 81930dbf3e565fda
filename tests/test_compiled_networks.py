"""The compiled pass through `refine`'s networks, against torch's in float64."""

from copy import deepcopy

import numpy as np
import pytest
import torch as th

from safety_sb3 import kernels
from safety_sb3.networks.fitted import Network
from safety_sb3.shield.tape import Tape


@pytest.fixture(autouse=True)
def _compiling(monkeypatch):
    monkeypatch.delenv("SAFETY_SB3_COMPILE", raising=False)
    monkeypatch.setattr(th, "get_num_threads", lambda: 1)


def network(*sizes):
    th.manual_seed(0)
    built = Network(*sizes).requires_grad_(False)
    for weight in built.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    return built


def compiled(built, inputs):
    with th.no_grad():
        return kernels.residual_network(inputs, [built.first, *built.hidden, built.last], built.skip)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 1, 64, 3), (70, 3, 13, 2), (5, 97, 33, 5)])
@pytest.mark.parametrize("n", [256, 321])
def test_it_agrees_with_torch(sizes, n):
    built, inputs = network(*sizes), (th.randn(sizes[0], n) * th.logspace(-2, 3, n)).T
    wanted = deepcopy(built).double()(inputs.double())
    errors = (compiled(built, inputs) - wanted).abs() / (1 + inputs.abs().amax(1, keepdim=True))
    assert errors.max() < 1e-5


@pytest.mark.parametrize("broken", [np.nan, np.inf, -np.inf])
def test_a_broken_row_stays_broken_and_spoils_no_other(broken):
    built, inputs = network(3, 2, 16, 3), th.randn(300, 3)
    clean, inputs[299, 1] = compiled(built, inputs), broken
    outputs = compiled(built, inputs)
    assert outputs[299].isnan().all()
    assert th.equal(outputs[:299], clean[:299])


def test_what_records_operations_sees_torchs():
    built, (first, second) = network(3, 2, 16, 3), th.randn(2, 300, 3)
    wanted = compiled(built, second)
    (played,) = Tape(lambda inputs: [built(inputs)], [first.numpy()]).play([second.numpy()])
    np.testing.assert_allclose(played, wanted, atol=1e-5)
    with th.no_grad():
        exported = th.export.export(built, (first,)).module()
    np.testing.assert_allclose(exported(second), wanted, atol=1e-5)
    assert built(second.requires_grad_()).requires_grad


def test_a_hook_counts_in_a_batch_of_any_size():
    built, inputs = network(3, 2, 16, 3), th.randn(300, 3)
    built.last.register_forward_hook(lambda _, __, output: output - 20)
    with th.no_grad():
        np.testing.assert_allclose(built(inputs)[:5], built(inputs[:5]), atol=1e-5)


def test_inputs_of_another_width_are_refused():
    with th.no_grad(), pytest.raises(RuntimeError, match="shapes"):
        network(3, 2, 16, 3)(th.zeros(300, 4))
