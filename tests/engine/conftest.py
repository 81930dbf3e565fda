import pytest

from tests.toys import quick, reference


@pytest.fixture
def saved(tmp_path):
    quick("Safety", "PPO", reference("PPO", "tensor")).learn(64).save(tmp_path / "model.zip")
    return tmp_path / "model.zip"
