"""For the library's tests and the plugins' alike."""

import gc

import torch

torch.set_num_threads(1)


def pytest_collection_finish() -> None:
    """Keep Python from searching all that has been imported for garbage, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)
