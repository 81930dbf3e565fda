"""Bad frames, covered starts and the code's own certificate, on a controller whose value is a formula."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import safety_sb3 as s3
from safety_sb3_deploy import export_c, load_c
from tests import machines
from tests.toys import CART

NAN = float("nan")


class Brake(s3.Controller):
    def __init__(self):
        super().__init__(spaces.Box(-5, 5, (2,)), spaces.Box(-1, 1, (1,)))

    def control(self, obs):
        return -20 * obs[:, 1]

    def value(self, obs):
        x, v = obs[:, 0], obs[:, 1]
        return 1 - torch.maximum(x.abs(), (x + v * v.abs() / 2).abs())


class Gentle(s3.ValueFilter):
    """It also refuses a proposal above a limit."""

    def __init__(self, model, threshold=None, limit=0.5, **kwargs):
        super().__init__(model, threshold, **kwargs)
        self.limit = limit

    def judge(self, case):
        passes, value, fallback = super().judge(case)
        gentle = torch.where(passes[:, None], case.proposals.clamp(max=self.limit), fallback)
        return passes & (case.proposals[:, 0] <= self.limit), value, gentle


def carts(n=256):
    return s3.make_tensor_env(CART, n, max_episode_steps=50)


def push(obs):
    return np.ones((len(obs), 1))


def printed(folder, body, *flags):
    """What a program prints that is compiled with these flags, and linked to the filter."""
    (folder / "main.c").write_text(f'#include <stdio.h>\n#include "shield.h"\nint main(void) {{ {body} return 0; }}\n')
    machines.run("cc", *machines.STRICT, "-O2", "-c", folder / "shield.c", "-o", folder / "shield.o")
    machines.run("cc", *flags, folder / "main.c", folder / "shield.o", "-o", folder / "main", "-lm")
    return machines.run(folder / "main").decode()


# One bad frame at the start, braking, four bad frames, a free step, and one that is out of range.
FRAMES = [[NAN, 0], [0.6, 0.9], *[[NAN, 0]] * 4, [0, 0], [99, 1]]
BLIND = [1, 0, 1, 2, 3, 4, 0, 0]
HOLDS = [
    ({"hold_steps": 2}, [0, -1, -1, -1, -1, -1, 0.5, -1], [0, 0, 0, 0, 1, 1, 0, 0]),
    ({"hold_steps": 0}, [0, -1, -1, -1, -1, -1, 0.5, -1], [1, 0, 1, 1, 1, 1, 0, 0]),
    ({"hold_steps": 2, "emergency_action": [0.25]}, [0.25, -1, -1, -1, 0.25, 0.25, 0.5, -1], [0] * 8),
]


@pytest.mark.parametrize(("settings", "actions", "must_stop"), HOLDS)
def test_bad_frames_hold_the_last_action_in_c(settings, actions, must_stop, tmp_path):
    export_c(shield := s3.ValueFilter(Brake(), 0.1, **settings), tmp_path)
    frames = str(FRAMES).replace("[", "{").replace("]", "}").replace("nan", "0.0f / 0.0f")
    body = f"""float obs[][2] = {frames}, proposal = 0.5f, safe; shield_state state; shield_reset(&state);
    for (int i = 0; i < 8; ++i) {{
        shield_step(&state, obs[i], &proposal, &safe);
        printf("%g %d %d ", safe, state.n_blind, state.must_stop);
    }}"""
    assert np.float32(printed(tmp_path, body).split()).reshape(8, 3).T.tolist() == [actions, BLIND, must_stop]
    for one in (shield, load_c(tmp_path, shield)):
        state, seen = one.initial_state(), []
        for frame in FRAMES:
            decision, state = one.step(state, np.float32(frame), [0.5])
            seen.append((decision.action.item(), state.n_blind.item(), decision.cause))
        causes = ["bad input", "value", *["bad input"] * 4, "", "range"]
        assert seen == list(zip(actions, BLIND, causes, strict=True))


def test_the_graph_holds_if_asked_and_otherwise_keeps_its_inputs_and_outputs(tmp_path):
    settings, actions, _ = HOLDS[2]
    s3.export_onnx(shield := s3.ValueFilter(Brake(), 0.1, **settings), tmp_path / "holds.onnx", hold=True)
    session = onnxruntime.InferenceSession(tmp_path / "holds.onnx")
    last, n_blind = np.float32([[0.25]]), np.int64([0])
    for frame, action, count in zip(FRAMES, actions, BLIND, strict=True):
        feed = {"obs": np.float32([frame]), "action": np.float32([[0.5]]), "last_action": last, "n_blind": n_blind}
        safe, _, _, last, n_blind = session.run(None, feed)
        assert (safe.item(), n_blind.item()) == (action, count)
    s3.export_onnx(shield, tmp_path / "plain.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "plain.onnx")
    plain = s3.ExportedFilter(shield, lambda feed: session.run(None, feed), "0")
    with pytest.warns(UserWarning, match="Using emergency_action"):
        assert [plain(np.float32(frame), [0.5])[0].item() for frame in FRAMES[1:3]] == [-1, 0.25]


def test_one_call_certifies_the_code_on_the_starts_of_the_filters_certificate(tmp_path):
    first = s3.certify(s3.ValueFilter(Brake(), 0.3), carts(), 0.05, 0.99, 0, horizon=30, nominal=push, early_end="safe")
    shield = s3.ValueFilter(Brake(), certificate=replace(first, start_level=0.1))
    proof = export_c(shield, tmp_path, env=carts(), nominal=push, seed=0, n_episodes=4000)
    assert (proof.epsilon, proof.confidence, proof.horizon, proof.early_end) == (0.05, 0.99, 30, "safe")
    assert (proof.threshold, proof.start_level, proof.n_failures, proof.seed) == (0.3, 0.1, 0, 1)
    values = Brake().value(carts(20_000).reset()).numpy()
    assert proof.coverage == pytest.approx((values >= 0.1).mean(), abs=0.03)
    assert proof.coverage > (values >= 0.3).mean() + 0.08
    # The filter in Python is tested on the same starts, and at its own threshold.
    again = s3.certify(shield, carts(), 0.05, 0.99, 1, horizon=30, nominal=push, n_episodes=4000)
    lower = s3.certify(s3.ValueFilter(Brake(), 0.1), carts(), 0.9, 0.99, 1, horizon=30, nominal=push, n_episodes=4000)
    assert again.n_certified == proof.n_certified == lower.n_certified
    assert again.driver_share == pytest.approx(proof.driver_share, abs=1e-3)
    assert again.driver_share < lower.driver_share - 0.02
    assert "This code itself played" in (tmp_path / "shield.h").read_text()
    assert load_c(tmp_path, Brake(), certificate=proof).is_certified

    # The values are 0.2, 0.05 and NaN.
    body = """volatile union { unsigned bits; float number; } bad = {0x7FC00000};
    float obs[][2] = {{0.8f, 0}, {0.95f, 0}, {bad.number, 0}};
    for (int i = 0; i < 3; ++i) printf("%d", shield_covers(obs[i]));"""
    assert printed(tmp_path, body, "-O2", "-ffast-math") == "100"
    export_c(s3.ValueFilter(Brake(), 0.1), tmp_path)
    assert printed(tmp_path, body, "-O2", "-ffast-math") == "000"


def test_code_that_fails_its_certification_is_not_written(tmp_path):
    with pytest.raises(s3.CertificationError):
        export_c(s3.ValueFilter(Brake(), -0.5), tmp_path, env=carts(), nominal=push, epsilon=0.05, seed=0)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:The filter changed every action")
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_users_rule_is_exported_and_certified_as_itself(is_loaded, tmp_path):
    first = s3.certify(Gentle(Brake(), 0.2), carts(), 0.05, 0.99, 0, nominal=push)
    shield = Gentle(Brake(), certificate=first)
    if is_loaded:
        shield.save(tmp_path / "gentle.filter")
        shield = s3.load_filter(tmp_path / "gentle.filter")
    proof = export_c(shield, tmp_path, env=carts(), nominal=push)
    assert (proof.filter, proof.settings["limit"], proof.driver_share) == ("Gentle", 0.5, 0)
    action, intervened = load_c(tmp_path, shield, certificate=proof)([[0, 0], [0, 0], [0.6, 0.9]], [[0.25], [1], [1]])
    assert (action.ravel().tolist(), intervened.tolist()) == ([0.25, 0.5, -1], [False, True, True])


def test_a_rule_that_branches_on_values_is_refused(tmp_path):
    class Branching(s3.ValueFilter):
        def judge(self, case):
            return super().judge(case._replace(obs=case.obs if case.obs.sum() > 0 else -case.obs))

    with pytest.raises(s3.ContractError, match=r"torch\.where in place of"):
        export_c(Branching(Brake(), 0.1), tmp_path)
