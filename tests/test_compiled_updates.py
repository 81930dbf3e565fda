"""The kernels against NumPy and torch, and when they are used. `test_fast_updates` compares whole updates."""

import errno
import os
import subprocess
import sys
import tempfile
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import safety_sb3 as s3
from safety_sb3 import kernels
from safety_sb3.updates.soap import RIDGE, Soap
from tests.test_fast_updates import OBSERVATIONS, WIDE, is_compiled
from tests.toys import Noise, quick, reference, same_weights

pytest.importorskip("numba")

import numba

from safety_sb3.kernels.jit import kernel
from safety_sb3.kernels.network import Network, sheets
from safety_sb3.kernels.optimizers import CompiledStepper, _soap_refresh


@pytest.fixture(autouse=True)
def _from_the_first_step(monkeypatch):
    monkeypatch.setattr(kernels, "FIRST_STEP", 0)
    monkeypatch.delenv("SAFETY_SB3_COMPILE", raising=False)


def learner(family, **kwargs):
    return quick("Safety", family, reference(family, "tensor"), **kwargs)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.ELU])
@pytest.mark.parametrize("rows", [1, 17, 600])
def test_a_network_gives_what_its_modules_do(activation, rows):
    torch.manual_seed(0)
    hidden, head = [nn.Linear(3, 67), activation(), nn.Linear(67, 5), activation()], nn.Linear(5, 2)
    x = torch.randn(rows, 3) * torch.logspace(-3, 2, rows)[:, None]
    x[-1, 0] = torch.nan if rows > 1 else 0
    expected = nn.Sequential(*hidden, head)(x).detach()
    np.testing.assert_allclose(Network(sheets(3), [(hidden, [head])])(x.numpy()), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize("cls", [torch.optim.Adam, Soap])
def test_the_optimisers_take_torchs_steps(cls, max_norm):
    torch.manual_seed(0)
    # One side is too long to rotate, and SOAP turns its bases from step 100 on.
    ours = nn.Sequential(nn.Linear(3, 9), nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 131), nn.Linear(131, 1))
    theirs, grads = deepcopy(ours), {p: torch.zeros_like(p) for p in ours.parameters()}
    stepper, optimizer = CompiledStepper(cls(ours.parameters(), 0.01), grads), cls(theirs.parameters(), 0.01)
    for _ in range(125):
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = grads[own].normal_().clone()
        stepper.step(max_norm)
        nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or np.inf)
        optimizer.step()
    assert stepper._tables is not None
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()), atol=2e-4, rtol=0)


@pytest.mark.parametrize("rank", [0, 3, 200])
def test_the_new_bases_are_orthogonal_and_lapacks(rank):
    torch.manual_seed(0)
    layer = nn.Linear(128, 17)
    stepper = CompiledStepper(Soap(layer.parameters(), 0.01), {p: torch.randn_like(p) for p in layer.parameters()})
    stepper.step()
    _, matrices, work, layout, _ = stepper._find_tables()
    (stack,) = layout.stacks
    for covariance, basis in (stack.left, stack.right):
        factor = torch.randn(len(basis[0]), rank)
        covariance.copy_(factor @ factor.T)
        basis.copy_(torch.linalg.qr(torch.randn_like(basis)).Q)
    expected = deepcopy(stack)
    expected.refresh()
    _soap_refresh(matrices, RIDGE, work)
    for (_, basis), (_, wanted) in ((stack.left, expected.left), (stack.right, expected.right)):
        torch.testing.assert_close(basis[0].T @ basis[0], torch.eye(len(basis[0])), atol=1e-5, rtol=0)
        # Beyond the rank, rounding decides.
        torch.testing.assert_close(basis[..., : rank or None], wanted[..., : rank or None], atol=1e-3, rtol=0)
    momenta = [one.left[1] @ one.mean @ one.right[1].mT for one in (stack, expected)]
    torch.testing.assert_close(*momenta, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["PPO", "SAC", "PPO2P", "SAC2P"])
def test_a_seed_decides_and_a_copy_trains_only_itself(family, tmp_path):
    first, second = learner(family).learn(128), learner(family).learn(128)
    assert is_compiled(first)
    assert same_weights(first, second)
    first.save(tmp_path / "model")
    loaded = type(first).load(tmp_path / "model", reference(family, "tensor")).learn(128)
    assert is_compiled(loaded)
    assert same_weights(first, second)
    assert not same_weights(first, loaded)


@pytest.mark.parametrize("family", ["PPO", "SAC"])
def test_parameters_and_optimiser_states_that_are_replaced_are_followed(family, monkeypatch):
    def learned(first_step):
        monkeypatch.setattr(kernels, "FIRST_STEP", first_step)
        model = learner(family, learning_rate=1e-3)
        start = deepcopy(model.learn(64).get_parameters())
        model.learn(64).set_parameters(start)
        for parameter in model.policy.parameters():
            parameter.data = 0.9 * parameter.data
        return model.learn(64).policy.parameters_to_vector()

    np.testing.assert_allclose(learned(0), learned(np.inf), atol=3e-4)


def test_what_the_kernels_do_not_cover_is_left_to_torch(monkeypatch):
    class OwnQ(s3.SafetySAC1P):
        def network_q(self, obs, actions):
            return 2 * super().network_q(obs, actions)

    class OwnMinibatches(s3.TensorSafetyRolloutBuffer):
        def get(self, batch_size=None):
            return super().get(batch_size)

    assert not is_compiled(OwnQ("MlpPolicy", reference("SAC", "tensor")))
    assert not is_compiled(learner("PPO", rollout_buffer_class=OwnMinibatches))
    for family in ("PPO", "SAC"):
        assert not is_compiled(learner(family, use_sde=True))
        assert not is_compiled(learner(family, policy_kwargs={"activation_fn": nn.SiLU}))
        env = Noise(OBSERVATIONS, WIDE)
        assert not is_compiled(quick("Safety", family, env, "MultiInputPolicy", critic_only=("gear",)))
        model = learner(family).learn(64)
        with model.value_heads()[0].register_forward_hook(lambda *_: None):
            assert type(model._make_update()).__name__ == f"{family}Update"
        assert is_compiled(model)
    monkeypatch.setenv("SAFETY_SB3_COMPILE", "0")
    assert not is_compiled(model)


def test_a_weighted_buffer_weighs_the_critics_loss():
    class Weightless(s3.TensorReplayBuffer):
        is_weighted = True

        def weigh(self, errors):
            return torch.zeros_like(errors)

    model = learner("SAC", replay_buffer_class=Weightless)
    before = deepcopy(list(model.critic.parameters()))
    assert model.learn(64)._n_updates
    torch.testing.assert_close(list(model.critic.parameters()), before, atol=0, rtol=0)


def test_a_short_run_and_one_without_numba_are_torchs(monkeypatch):
    monkeypatch.setattr(kernels, "FIRST_STEP", 20)
    model = learner("SAC").learn(64)
    assert not is_compiled(model)
    assert is_compiled(model.learn(256))
    monkeypatch.setattr(kernels, "_has_numba", kernels._has_numba.__wrapped__)
    monkeypatch.setitem(sys.modules, "numba", None)
    model = learner("SAC").learn(256)
    assert model._n_updates > 20
    assert not is_compiled(model)


def test_another_process_compiles_nothing():
    Network(sheets(1), [([], [nn.Linear(1, 1)])])(np.zeros((1, 1), np.float32))
    program = (
        "import numba, numpy, torch; from safety_sb3.kernels.network import Network, sheets\n"
        "with numba.core.event.install_recorder('numba:compile') as compiled:\n"
        "    Network(sheets(2), [([], [torch.nn.Linear(2, 3)])])(numpy.zeros((5, 2), 'f'))\n"
        "assert not compiled.buffer"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def new_kernel():
    """The same one each time, as a new process would find it."""

    def double(x):
        x[0] *= 2

    return kernel(double)


def compiles(double):
    """Whether a call has to. It must also do its work, once."""
    with numba.core.event.install_recorder("numba:compile") as compiled:
        double(x := np.array([3.0]))
    assert x[0] == 6
    return bool(compiled.buffer)


@pytest.mark.parametrize("damage", [b"", b"no pickle", None], ids=["empty", "garbage", "unreadable"])
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"], ids=["index", "code"])
def test_a_damaged_cache_is_passed_over_and_mended(pattern, damage, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [compiles(new_kernel()) for _ in range(2)] == [True, False]
    (path,) = tmp_path.rglob(pattern)
    if damage is None:
        path.unlink()
        path.mkdir()
    else:
        path.write_bytes(damage)
    assert [compiles(new_kernel()) for _ in range(3)] == [True, True, damage is None]


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    def fill_up(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    double = new_kernel()
    monkeypatch.setattr(os, "replace", fill_up)
    assert [compiles(double), compiles(double)] == [True, False]
    # Now no folder is found that takes a file.
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: fill_up())
    double = new_kernel()
    assert [compiles(double), compiles(double)] == [True, False]
