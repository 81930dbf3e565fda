"""Direct preference optimisation (Rafailov et al., NeurIPS 2023), on pairs of episodes."""

import os
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, ClassVar, Self

import torch as th
from stable_baselines3.common.logger import Logger

import safety_sb3 as s3
from safety_sb3_zoo.episodes import EpisodeLearner, Episodes, require_positive
from safety_sb3_zoo.pairs_file import read_pairs


class AbstractDPO(EpisodeLearner):
    """DPO in the mode given as `mode=`. It makes the better episode of each pair likelier than a frozen reference does.

    `learn` plays its own pairs and ranks them by the mode's outcome. `learn_from_pairs` reads them from a file. The
    reference is the policy as it is when either is first called, so clone or warm-start it before.

    Args:
        policy: `"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"` or an actor-critic policy class.
        env: An env of any kind.
        args: As for `EpisodeLearner`.
        beta: The higher it is, the nearer the policy stays to the reference.
        kwargs: As for `EpisodeLearner`.
    """

    algorithm = "DPO"
    SAVED_STATE: ClassVar[dict[str, str]] = {"has_reference": "has_reference"}
    has_reference = False

    def __init__(self, policy: Any, env: Any, *args: Any, beta: float = 0.02, **kwargs: Any) -> None:
        require_positive(beta=beta)
        self.beta = beta
        super().__init__(policy, env, *args, **kwargs)

    def margin_defaults(self, env: Any, given: dict[str, Any]) -> dict[str, Any]:
        # Nothing clips a round's change, as in PPO, so at PPO's rate a good policy can be lost again.
        return super().margin_defaults(env, given) | {"learning_rate": 3e-4}

    def _setup_model(self) -> None:
        super()._setup_model()
        self.reference = deepcopy(self.policy).requires_grad_(False).eval()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        networks, variables = super()._get_torch_save_params()
        return [*networks, "reference"], variables

    def reset_reference(self) -> None:
        """Make the policy as it is now the reference, so that learning can move as far again."""
        self.reference.load_state_dict(self.policy.state_dict())
        self.has_reference = True

    def learn(self, *args: Any, **kwargs: Any) -> Self:
        if not self.has_reference:
            self.reset_reference()
        return super().learn(*args, **kwargs)

    def learn_from_pairs(self, path: str | os.PathLike[str], rounds: int = 10) -> Self:
        """Learn from a file of ranked pairs, without stepping the env.

        Args:
            path: A UTF-8 JSONL file. Each line is `{"chosen": EPISODE, "rejected": EPISODE}`, and an episode is
                `{"observations": [...], "actions": [...]}`, with one observation for each action, in the env's units.
            rounds: How often to go over the file `n_epochs` times.

        Returns:
            The model.
        """
        require_positive(whole=True, rounds=rounds)
        if self.history or self.refinement is not None or self.get_vec_normalize_env() is not None:
            raise s3.ContractError(
                "A file's pairs train a plain policy on the env's own observations. Use a model without history, "
                "without a normalising wrapper, and refine it afterwards."
            )
        steps, n_pairs = read_pairs(path, self.policy)
        if not self.has_reference:
            self.reset_reference()
        if not hasattr(self, "_logger"):
            self._logger = Logger(None, [])
        chosen = 2 * th.arange(n_pairs, device=self.device)
        for done in range(rounds):
            self._current_progress_remaining = 1 - done / rounds
            self.descend(self._pair_losses(steps, chosen, chosen + 1))
        return self

    def losses(self, steps: Episodes, outcomes: th.Tensor) -> Iterator[th.Tensor]:
        better, worse, group = (outcomes[:, None] > outcomes[None]).nonzero().T
        return self._pair_losses(steps, better * self.n_envs + group, worse * self.n_envs + group)

    def _pair_losses(self, steps: Episodes, chosen: th.Tensor, rejected: th.Tensor) -> Iterator[th.Tensor]:
        with th.no_grad():
            reference = steps.log_probs(self.reference)
        for pairs in self.shuffled(len(chosen)):
            wanted = th.cat([chosen[pairs], rejected[pairs]])
            rows = th.isin(steps.episode, wanted)
            batch = steps.take(rows)
            # The dynamics cancel from the ratio of an episode's probabilities, which leaves those of its actions.
            gains = reference.new_zeros(int(wanted.max()) + 1)
            gains = gains.index_add(0, batch.episode, batch.log_probs(self.policy) - reference[rows])
            yield -th.nn.functional.logsigmoid(self.beta * (gains[chosen[pairs]] - gains[rejected[pairs]])).mean()
