"""The networks of two-player SAC."""

from copy import copy
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.sac.policies import Actor, SACPolicy

from safety_sb3._migration import REPLACED
from safety_sb3.stepping.game import split_box


def __getattr__(name: str) -> Any:
    # `from ... import` would replace the text of an AttributeError.
    raise ImportError(REPLACED[name]) if name in REPLACED else AttributeError(f"{__name__} has no attribute {name!r}")


class TwoPlayerSACPolicy(SACPolicy):
    """Two actors and one critic over their joint action. `predict` gives the control alone.

    Args:
        observation_space: The space that both players observe.
        action_space: The joint action's Box. The attribute of this name is the control's part.
        lr_schedule: The learning rate schedule.
        ctrl_action_dim: How many leading entries of the action are the control. The learner passes it.
        kwargs: The keywords of SB3's `SACPolicy`, which hold for both actors.

    Attributes:
        actor: The control's actor.
        dstb_actor: The disturbance's actor, which always has a feature extractor of its own.
    """

    _default_extractor: type[BaseFeaturesExtractor] | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        ctrl_action_dim: int,
        **kwargs: Any,
    ) -> None:
        self._sides = split_box(action_space, ctrl_action_dim)
        if self._default_extractor is not None:
            kwargs.setdefault("features_extractor_class", self._default_extractor)
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self.action_space = self._sides[0]

    def _build(self, lr_schedule: Schedule) -> None:
        # The other side's actor comes from a copy, so that a subclass's `make_actor` builds both.
        other_side = copy(self)
        self.actor_kwargs, other_side.actor_kwargs = (self.actor_kwargs | {"action_space": box} for box in self._sides)
        super()._build(lr_schedule)
        self.dstb_actor: Actor = other_side.make_actor()
        rate: dict[str, Any] = {"lr": lr_schedule(1)}
        self.dstb_actor.optimizer = self.optimizer_class(self.dstb_actor.parameters(), **rate, **self.optimizer_kwargs)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        joint = {"action_space": self.critic.action_space, "ctrl_action_dim": self._sides[0].shape[0]}
        return super()._get_constructor_parameters() | joint

    def reset_noise(self, batch_size: int = 1) -> None:
        """Draw new gSDE matrices for both actors.

        Args:
            batch_size: The number of matrices for each.
        """
        super().reset_noise(batch_size)
        self.dstb_actor.reset_noise(batch_size)

    def set_training_mode(self, mode: bool) -> None:
        """Switch layers such as dropout between training and evaluation.

        Args:
            mode: True for training.
        """
        super().set_training_mode(mode)
        self.dstb_actor.set_training_mode(mode)


class TwoPlayerCnnPolicy(TwoPlayerSACPolicy):
    """What `"CnnPolicy"` stands for."""

    _default_extractor = NatureCNN


class TwoPlayerMultiInputPolicy(TwoPlayerSACPolicy):
    """What `"MultiInputPolicy"` stands for."""

    _default_extractor = CombinedExtractor
