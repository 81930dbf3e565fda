"""Names that programs written for safety-stable-baselines use. `docs/migrating.md` lists what still differs."""

import re
import traceback
from typing import Any, NoReturn

from safety_sb3.errors import ContractError

BICYCLE = (
    "safety_sb3.testing.bicycle5d is the env 'safety_sb3/Bicycle5D-v0' here, with the dynamics in "
    "safety_sb3.envs.Bicycle5D. Build it with gymnasium.make or safety_sb3.make_tensor_env."
)
REPLACED = {
    "AsymmetricActorCriticPolicy": "AsymmetricActorCriticPolicy is not needed here. Pass 'MlpPolicy': the critic reads "
    "a tensor env's critic_obs() by itself, or the keys of a Dict observation that critic_only= names."
}
_OLD_LEARNER = re.compile(r"(Isaacs|Gameplay|Safety|ReachAvoid|Cumulative)(PPO|SAC|A2C|DQN)")
_MASKED = re.compile(r"(Safety|ReachAvoid|Cumulative)MaskedPPO(?:1P)?")
_GAMES = {"Isaacs": "Safety", "Gameplay": "ReachAvoid"}


def new_learner_name(name: str) -> str | None:
    """Today's name for a learner's old one."""
    if masked := _MASKED.fullmatch(name):
        return f"{masked[1]}PPO1P"
    if not (old := _OLD_LEARNER.fullmatch(name)):
        return None
    return f"{_GAMES[old[1]]}{old[2]}2P" if old[1] in _GAMES else f"{name}1P"


def refuse_name(message: str) -> NoReturn:
    """For a package's `__getattr__`. `from package import name` would replace an `AttributeError` with its own text."""
    is_import = traceback.extract_stack(limit=3)[0].name == "_handle_fromlist"
    raise (ImportError if is_import else AttributeError)(message)


def renaming(name: str) -> str:
    """What to say of a learner's old name."""
    return f"It is called {new_learner_name(name)} here." + " It reads the env's policy_mask." * ("Masked" in name)


class DeclaresMode:
    """For learners and buffers: a subclass's `_MODE` is its `mode`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        nearest: Any = next((own for base in cls.__mro__ if {"_MODE", "mode"} & (own := vars(base)).keys()), {})
        if "_MODE" in nearest:
            if nearest.get("mode", nearest["_MODE"]) != nearest["_MODE"]:
                raise ContractError(f"{cls.__name__} has both _MODE and another mode. Keep one of them.")
            cls.mode = nearest["_MODE"]  # type: ignore[attr-defined]


class PrivateMask:
    """A tensor env's `policy_mask`, which is its `_policy_mask` until it is set."""

    def __get__(self, env: Any, _owner: Any = None) -> Any:
        return getattr(env, "_policy_mask")  # noqa: B009


class ReachAvoidAttributes(DeclaresMode):
    """For buffers: the column `l_x` and the option `terminal_type`, as attributes where the mode has them."""

    signals: dict[str, Any]
    options: dict[str, Any]
    _mode: Any

    @property
    def l_x(self) -> Any:
        """The column `signals["l_x"]`."""
        return self._entry(self.signals, "l_x")

    @l_x.setter
    def l_x(self, column: Any) -> None:
        self.l_x[...] = column

    @property
    def terminal_type(self) -> str:
        """What the backup makes of an episode's last step."""
        return self._entry({**self._mode.options, **self.options}, "terminal_type")

    @terminal_type.setter
    def terminal_type(self, value: str) -> None:
        self._mode.with_options(terminal_type=value)
        self.options = self.options | {"terminal_type": value}

    def _entry(self, entries: dict[str, Any], name: str) -> Any:
        if name not in entries:
            raise AttributeError(f"A {self._mode.name} buffer has no {name}.")
        return entries[name]
