import pytest

import safety_sb3 as s3
from tests.toys import CART, quick


@pytest.fixture
def certified():
    """A barely trained model, and a certificate for its value filter that holds because one step cannot reach a wall."""
    env = s3.with_starts(s3.make_tensor_env(CART, 16), [[0.0, 0.0], [0.1, 0.2]])
    model = quick("Safety", "SAC", env).learn(64)
    return model, s3.certify(
        model, env, 0.1, 0.9, 0, horizon=1, n_episodes=64, nominal="random", starts="two states at rest"
    )
