"""Group relative policy optimisation (Shao et al., arXiv 2402.03300)."""

from collections.abc import Iterator
from typing import Any

import torch as th

from safety_sb3_zoo.episodes import EpisodeLearner, Episodes, require_positive


class AbstractGRPO(EpisodeLearner):
    """GRPO in the mode given as `mode=`: PPO's clipped loss, with an episode's rank in its group as the advantage.

    Ranks stand in for the paper's standardised rewards, since a margin's size says little beside its order. There is
    no pull towards a reference, as training starts from no pretrained policy.

    Args:
        policy: `"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"` or an actor-critic policy class.
        env: An env of any kind.
        args: As for `EpisodeLearner`.
        clip_range: How far from 1 the ratio of an action's probabilities may move in a round.
        kwargs: As for `EpisodeLearner`.
    """

    algorithm = "GRPO"

    def __init__(self, policy: Any, env: Any, *args: Any, clip_range: float = 0.2, **kwargs: Any) -> None:
        require_positive(clip_range=clip_range)
        self.clip_range = clip_range
        super().__init__(policy, env, *args, **kwargs)

    def losses(self, steps: Episodes, outcomes: th.Tensor) -> Iterator[th.Tensor]:
        # The share of its group that an episode beats, less the share that beats it.
        ranks = (outcomes[:, None] - outcomes[None]).sign().mean(dim=1).flatten()
        steps = steps.take(ranks[steps.episode] != 0)
        if not len(steps.episode):
            return
        with th.no_grad():
            before = steps.log_probs(self.policy)
        for rows in self.shuffled(len(before)):
            batch = steps.take(rows)
            ratio, advantage = (batch.log_probs(self.policy) - before[rows]).exp(), ranks[batch.episode]
            yield -th.minimum(
                ratio * advantage, ratio.clamp(1 - self.clip_range, 1 + self.clip_range) * advantage
            ).mean()
