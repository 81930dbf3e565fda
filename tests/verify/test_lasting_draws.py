import pytest

import safety_sb3 as s3
from tests.known import perfect_cart
from tests.toys import CART


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: s3.repeat_actions(env, 1), lambda env: env.as_numpy()])
def test_an_env_whose_draws_outlast_its_episodes_is_not_certified(wrap):
    env = s3.make_tensor_env(CART, 8)
    env.lasting_draws = "each copy's friction"
    with pytest.raises(s3.ContractError, match="each copy's friction lasts beyond an episode"):
        s3.certify(perfect_cart(False), wrap(env), 0.1)
