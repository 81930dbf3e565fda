"""Who plays an episode: a controller, and on a game the adversary that the user names."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from stable_baselines3.common.preprocessing import get_action_dim

from safety_sb3._observations import Obs
from safety_sb3.controller import Controller, as_controller, memory_of, name_of, outer_statistics, require_spaces
from safety_sb3.errors import ContractError
from safety_sb3.modes import Mode
from safety_sb3.questions import controls, disturbances, known_values, opponent
from safety_sb3.stepping import game
from safety_sb3.stepping.arena import arena
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv
from safety_sb3.stepping.critic_obs import with_critic_obs
from safety_sb3.stepping.memory import Memory, longest, seen_with
from safety_sb3.stepping.ports import Port, open_port
from safety_sb3.verify.clocks import Memoryless


class BareContest:
    """An env on which a controller that is no learner is to be played."""

    def __init__(self, env: BatchedEnv, memory: Memory | None = None) -> None:
        self.env, self._memory, self._watched = env, memory, dict[int, Memoryless]()

    def open_port(self, mode: Mode) -> Port:
        """A port that remembers enough for the model, and for the adversaries that `against` has been given."""
        return open_port(self.env, mode, self._memory)

    def against(self, adversary: Any, control: game.Act, only_one: bool = False) -> list[game.Act]:
        """The joint policy to play. An env that is a game says so, or its adversary does."""
        is_idle = adversary is None or (isinstance(adversary, str) and adversary in ("auto", "none"))
        if is_idle and game.declared_control_dim(self.env) is None:
            return [control]
        dim = game.control_dim(self.env, getattr(adversary, "ctrl_action_dim", None))
        return [self._joint(control, None if is_idle else adversary, dim)]

    def _joint(self, control: game.Act, adversary: Any, dim: int) -> game.Act:
        self._memory = longest(self._memory, memory_of(adversary))
        if callable(adversary) and not (hasattr(adversary, "traits") or hasattr(adversary, "as_controller")):
            # One record over all uses, or a clock could run out unnoticed in a few short ones.
            watched = Memoryless(adversary, adversary, "Put a disturbance that depends on time into the env.")
            adversary = self._watched.setdefault(id(adversary), watched)
        return game.together(control, opponent(adversary, self.env, dim))


class Contest(BareContest):
    """A model that is ready to be played on an env."""

    def __init__(self, model: Any, env: BatchedEnv, deterministic: bool = True) -> None:
        self._name = name_of(model.as_controller())
        self.controller: Controller = model.as_controller().for_env(env, deterministic)
        super().__init__(env, self.controller.traits.memory)
        self.has_disturbance = game.has_disturbance(self.controller.action_space, env.action_space)
        is_declared = self.controller.disturbance_space is not None or game.declared_control_dim(env) is not None
        self.is_game = self.has_disturbance and is_declared
        # Only in a margin mode does the value's sign claim anything.
        self.value = self._through(partial(known_values, self.controller)) if self.controller.mode.is_margin else None
        self.control = self._through(partial(controls, self.controller))

    def seen(self, obs: Obs) -> Obs:
        """What the controller takes of the observations of `open_port`."""
        return (
            obs if self._memory is None else seen_with(self.controller.traits.memory, self.env.observation_space, obs)
        )

    def _through(self, act: game.Act) -> game.Act:
        return lambda obs: act(self.seen(obs))

    def against(self, adversary: Any, control: game.Act | None = None, only_one: bool = False) -> list[game.Act]:
        """The joint policies to play: `control`, or the model's, with each disturbance that `adversary` stands for."""
        name = adversary if isinstance(adversary, str) else "none" if adversary is None else "given"
        if only_one and name == "worst":
            raise ContractError(
                "This needs one adversary, but 'worst' stands for several. Pass 'learned', a model or a function."
            )
        model, env, own = self.controller, self.env, self.controller.disturbance_space
        control = control or self.control
        if not (self.is_game or (self.has_disturbance and name != "auto")):
            require_spaces(model, env, env.action_space)
            if own is None:
                game.refuse_game(env, self._name)
            if name not in ("auto", "none"):
                raise ContractError(
                    f"The env's action has no disturbance for adversary={adversary!r}. Pass a game env."
                )
            return [control]
        dim = game.control_dim(env, get_action_dim(model.action_space))
        controlled, here = game.split(env.action_space, dim)
        require_spaces(model, env, controlled)
        if name not in ("learned", "worst") and not (name == "auto" and own):
            return [self._joint(control, None if name == "auto" else adversary, dim)]
        opponents = model.past_disturbances() if name == "worst" else [partial(disturbances, model)]
        if not (own and opponents):
            needs = "a two-player model trained with use_leaderboard=True" if name == "worst" else "a two-player model"
            raise ContractError(f"adversary={name!r} needs {needs}. Pass 'none', 'random', a callable or a model.")
        if own != here:
            raise ContractError(
                f"The model's disturbance acts in {own}, and this game's in {here}, so it would not test this "
                "game. Use best_response_attack, or pass adversary=model to play it as it is."
            )
        return [game.together(control, self._through(one)) for one in opponents]


@contextmanager
def contest(
    user: str, model: Any, env: AnyEnv, n_episodes: int, seed: int | None, deterministic: bool = True
) -> Iterator[Contest]:
    """The model on the env, which is given back as it was. `user` names the tool, for its refusals."""
    with arena(env, n_episodes, outer_statistics(as_controller(model, user)), seed) as batch:
        yield Contest(model, with_critic_obs(batch, model.as_controller().traits.critic_only), deterministic)
