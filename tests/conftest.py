import pytest
from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(params=["numpy", "tensor"])
def kind(request):
    return request.param


@pytest.fixture(params=["PPO", "A2C", "SAC", "DQN"])
def algorithm(request):
    return request.param


@pytest.fixture(params=["Safety", "ReachAvoid", "Cumulative"])
def prefix(request):
    return request.param


@pytest.fixture(params=["PPO2P", "SAC2P"])
def duo(request):
    return request.param


@pytest.fixture(params=["PPO", "A2C", "SAC", "DQN", "PPO2P", "SAC2P"])
def family(request):
    return request.param
