"""Importance weights on the critic's loss of any off-policy algorithm, whose `train` knows nothing of them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import nn


@contextmanager
def weighted_by(buffer: Any, learner: Any) -> Iterator[None]:
    """Within the block, each batch's errors go to `buffer.weigh`, and its answer weighs the critic's loss.

    A loss is a sum over rows, so weighing a row's loss is the same as weighing the gradient at the critic's output.
    The first pass with gradients after a batch is drawn is the critic's own. Later ones serve the actor.
    """
    heads, sample_targets = learner.value_heads(), learner.sample_targets
    waiting: dict[nn.Module, th.Tensor] = {}

    @th.no_grad()
    def sample(source: Any, batch_size: int) -> ReplayBufferSamples:
        batch = sample_targets(source, batch_size)
        errors = (learner.network_q(batch.observations, batch.actions) - batch.rewards.mean(dim=1)).abs()
        waiting.update(dict.fromkeys(heads, buffer.weigh(errors)))
        return batch

    def weigh(head: nn.Module, _inputs: Any, output: th.Tensor) -> None:
        if output.requires_grad and (weights := waiting.pop(head, None)) is not None:
            # An algorithm may pass further rows along, which are not in its loss.
            weights = nn.functional.pad(weights, (0, len(output) - len(weights)), value=1.0)
            output.register_hook(lambda gradient: gradient * weights.reshape(-1, *[1] * (gradient.ndim - 1)))

    with ExitStack() as stack:
        for head in heads:
            stack.enter_context(head.register_forward_hook(weigh))
        learner.sample_targets = sample
        stack.callback(delattr, learner, "sample_targets")
        yield
