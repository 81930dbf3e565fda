"""What all learners share: their keywords, their env, and the questions that they answer."""

import inspect
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial, update_wrapper
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from safety_sb3 import backups
from safety_sb3._migration import DeclaresMode
from safety_sb3._observations import Obs
from safety_sb3._swap import swapped
from safety_sb3._torch import making_float32, outside_inference_mode
from safety_sb3.engine.answers import Answering
from safety_sb3.engine.keywords import keywords_of, with_defaults
from safety_sb3.errors import ContractError, did_you_mean, require_counts
from safety_sb3.gamma_anneal import GammaAnnealMixin, GammaSchedule, up_to
from safety_sb3.modes import Mode
from safety_sb3.networks.actors import Player, join
from safety_sb3.networks.named_margins import NamedMarginScale, widen
from safety_sb3.networks.normalizer import ObsNormalizer
from safety_sb3.networks.privileged import as_keys, hide_from
from safety_sb3.networks.ranges import Extent
from safety_sb3.networks.scales import MarginScale, last_layer, start_at
from safety_sb3.registry import get_mode
from safety_sb3.stepping.actions import ActionUnits
from safety_sb3.stepping.arena import derived_seed
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv, as_batch, device_for, margin_names_of
from safety_sb3.stepping.critic_obs import KEY, with_critic_obs
from safety_sb3.stepping.game import refuse_game
from safety_sb3.stepping.memory import LONGEST, Memory
from safety_sb3.stepping.recurrence import RecurrentMemory
from safety_sb3.stepping.reward_wrappers import refuse_reward_wrappers, refuse_unsaved_statistics
from safety_sb3.stepping.user_normalizer import find_normalizer, restore_statistics, statistics_of
from safety_sb3.tensor_env import TensorVecEnv


class Learner(DeclaresMode, GammaAnnealMixin, Answering):
    """The keywords and methods of every learner, beside those of its SB3 parent.

    Args:
        policy: `"MlpPolicy"`, `"CnnPolicy"`, `"MultiInputPolicy"` or a policy class.
        env: A Gymnasium env or its id, a Gymnasium vector env, an SB3 `VecEnv` or a `TensorVecEnv`.
        args: The SB3 parent's further positional arguments.
        mode: For the `Abstract*` classes, one of `MODES` or a plugin's; `"safety"` by default. Others have theirs.
        gamma_anneal: True for the default schedule, which starts at `gamma`; False for a constant discount; or a
            schedule, which wins over `gamma`. By default on, and off for Cumulative.
        normalize_obs: Whether the model standardises observations, inside itself. By default on, and off for
            Cumulative and behind a normalising wrapper. Images and discrete observations are left alone.
        bootstrap_on_timeout: Whether a time limit is looked through. False makes it an ending.
        failure_penalty: What is subtracted from `g` on a failed step, as a share of the margin scale. It sharpens the
            safe set's edge and does not move the undiscounted set. 0 gives the published backup. Cumulative
            learners have no failures and ignore it.
        sharpen_margins: Whether the networks learn values in units that are finer near 0 and step up there. `value`
            converts back, and for deterministic dynamics the undiscounted set stays. By default on if the mode allows
            it, γ is annealed and there is a failure penalty.
        schedule_steps: The env steps that all schedules span, over any number of `learn` calls. By default each
            call's total.
        history: How many past observations and executed controls the networks also see, up to 256. Use it with delays,
            noisy sensors, or parameters that the observation does not show. `predict` then carries a state.
        critic_only: Keys of a Dict observation that the actors never see, such as a simulator's true state. A filter
            cannot see them either, so it needs `refine` first. Not for DQN.
        kwargs: The SB3 parent's keywords. For margin learners, those left out get defaults that suit the env.
    """

    mode: str = backups.AVOID
    algorithm: ClassVar[str]
    """The middle part of the class name."""
    n_players: ClassVar[int] = 1
    has_critic: ClassVar[bool] = True
    """False for an algorithm that learns no value. Its `network_value` gives NaN, and `refine` fits it a value."""
    learns_task: ClassVar[bool] = False
    """True for a Cumulative algorithm that takes an env with margins, and maximises the `task_reward` kept there."""

    _awaits_seed = False
    """Whether it was loaded, and has not seeded the global generators since."""
    _first_bias: th.Tensor | None = None
    """That of a new critic's last layer, if it calls states safe."""
    _finds_time_scale = False
    """Whether training is still reading `_time_scale` from its episodes."""
    _COUNTED_IN_STEPS: ClassVar[set[str]] = {"gamma", "use_sde"}
    """The keywords whose defaults follow the time scale. A user who passes one has chosen the scale."""
    _WITHOUT_BUFFER: ClassVar[dict[str, Any]]
    """The attributes with which SB3 builds no buffer of its own."""

    def __init__(
        self,
        policy: Any,
        env: AnyEnv | None,
        *args: Any,
        mode: str | None = None,
        gamma_anneal: bool | GammaSchedule | None = None,
        normalize_obs: bool | None = None,
        bootstrap_on_timeout: bool = True,
        failure_penalty: float = 0.1,
        sharpen_margins: bool | None = None,
        schedule_steps: int | None = None,
        history: int = 0,
        critic_only: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        self._choose_mode(mode, kwargs)
        if not failure_penalty >= 0:
            raise ContractError(f"failure_penalty={failure_penalty} would reward failing. Pass 0 or more.")
        if schedule_steps is not None and not schedule_steps > 0:
            raise ContractError(f"schedule_steps={schedule_steps} spans nothing. Pass a positive step count, or None.")
        is_margin = self._mode.is_margin
        batch = None if env is None else as_batch(env, kwargs.get("verbose", 0))
        if batch is not None and not critic_only and kwargs.get("_init_setup_model", True) and self._has_actor():
            own, batch = batch, with_critic_obs(batch)
            if batch is not own:
                policy, critic_only = "MultiInputPolicy" if policy == "MlpPolicy" else policy, (KEY,)
        self.gamma_anneal = is_margin if gamma_anneal is None else gamma_anneal
        unwrapped = statistics_of(find_normalizer(batch)) is None
        self.normalize_obs = is_margin and unwrapped if normalize_obs is None else normalize_obs
        self.bootstrap_on_timeout, self.failure_penalty = bootstrap_on_timeout, failure_penalty
        self.sharpen_margins, self.schedule_steps = sharpen_margins, schedule_steps
        self.history, self.critic_only = history, critic_only  # type: ignore[assignment]

        given = inspect.signature(super().__init__).bind(policy, batch, *args, **kwargs).arguments
        given["policy_kwargs"] = dict(given.get("policy_kwargs") or {})
        given["device"] = device_for(batch, given.get("device", "auto"))
        if critic_only:
            given["policy_kwargs"] = self._with_own_extractors(given["policy_kwargs"])
        if batch is not None and is_margin:
            is_open = gamma_anneal is None and not given.keys() & self._COUNTED_IN_STEPS
            self._finds_time_scale = is_open and given.get("_init_setup_model", True)
            # SB3's `load` builds without set-up, and the file then says what its networks learned.
            if given.get("_init_setup_model", True) and self._mode.edge and self._can_learn_each_margin(given):
                self._margin_names = margin_names_of(batch)
            defaults = self.margin_defaults(batch, given)
            if self.gamma_anneal and self._mode.keeps_pessimism:
                # A low start lets the value recover from the crashes of the first, random policy.
                defaults["gamma"] = 0.9
            start = given.get("gamma", defaults.get("gamma", 0.99))
            if gamma_anneal is None and self._edge() is not None and 0 <= start <= 1:
                self.gamma_anneal = self._default_schedule(start)
            given = with_defaults(self, super().__init__, given, defaults)
        if batch is None and given.get("_init_setup_model", True):
            raise ContractError("A new learner needs an env. To open a saved one without, use safety_sb3.load(path).")
        try:
            with making_float32():
                super().__init__(**given)
        except AssertionError as error:
            # SB3 checks its arguments, the kind of action among them, with assertions.
            raise ContractError(f"{type(self).__name__} cannot be built with these arguments. {error}") from error

    def _choose_mode(self, mode: str | None, kwargs: dict[str, Any]) -> None:
        """Set `mode` and its options, and take those out of `kwargs`."""
        name = type(self).__name__
        if not isinstance(mode, str | None):
            raise ContractError(
                f"mode={mode!r} is no name. Pass a mode's name; register_plugin adds a Mode of your own."
            )
        if self.has_fixed_mode() and mode not in (None, self.mode):
            raise ContractError(f"{name} learns in the {self.mode} mode, not mode={mode!r}. Use that mode's class.")
        self.mode = get_mode(mode or self.mode).name
        for option, default in get_mode(self.mode).options.items():
            if option in self._keywords() or hasattr(self, option):
                raise ContractError(
                    f"The {self.mode} mode has an option {option!r}, a name that {name} uses itself. Rename the option."
                )
            setattr(self, option, kwargs.pop(option, default))
        self._mode = self._configured_mode()
        for keyword in kwargs.keys() - self._keywords():
            known = [*self._keywords(), *self._mode.options]
            raise ContractError(f"{name} has no keyword {keyword!r}.{did_you_mean(keyword, known)}")

    def _has_actor(self) -> bool:
        """Whether it acts by another network than its critic."""
        return True

    def _with_own_extractors(self, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
        """For `critic_only`, the actor and the critic must read the observation apart."""
        if policy_kwargs.get("share_features_extractor"):
            raise ContractError("critic_only needs an extractor for each network. Leave share_features_extractor out.")
        return policy_kwargs | {"share_features_extractor": False}

    def _control_space(self) -> Any:
        return self.action_space

    def _setup_inputs(self) -> None:
        """What the networks see besides the observation, and what the actors do not."""
        require_counts(0, history=self.history)
        if (self.history or 0) > LONGEST:
            raise ContractError(f"history={self.history} is past the limit of {LONGEST}. Lower it.")
        self.history, self.critic_only = int(self.history or 0), as_keys(self.critic_only, self.observation_space)
        design = self.observation_space, self._control_space(), self.history, self.critic_only
        self._memory = Memory(*design) if self.history else None
        if width := self.recurrent_width():
            if self.history or self.critic_only:
                raise ContractError(f"{type(self).__name__} has its own memory. Leave history and critic_only out.")
            self._memory = RecurrentMemory(self.observation_space, width)

    def recurrent_width(self) -> int:
        """For a recurrent algorithm, how many numbers its policy carries from step to step; by default 0.

        The policy then sees each observation followed by those numbers, which are 0 as an episode begins. Its method
        `next_state(inputs)` gives the next ones. Training, evaluation, filters and exported files carry them along.
        """
        return 0

    def _can_learn_each_margin(self, given: dict[str, Any]) -> bool:
        """Whether the algorithm, with these arguments, takes named margins. If not, it learns their minimum."""
        return False

    def _is_as_in(self, cls: type, methods: tuple[str, ...]) -> bool:
        """Whether a subclass has left these methods alone."""
        return all(getattr(type(self), name) is getattr(cls, name) for name in methods)

    @property
    def _n_margins(self) -> int:
        """The critic's outputs, if it has several; otherwise 0."""
        return len(self._margin_names) if len(self._margin_names) > 1 else 0

    def _require_margins(self, names: tuple[str, ...], source: str) -> None:
        if self._margin_names and names != self._margin_names:
            raise ContractError(
                f"The model has learned the margins {self._margin_names}, but the {source} names {names or 'none'}. "
                "Give it the same names in the same order, or warm_start a new learner from this one."
            )

    @classmethod
    def has_fixed_mode(cls) -> bool:
        """Whether the class says its mode, so that it takes no `mode=`."""
        return next(base for base in cls.__mro__ if "mode" in vars(base)) is not Learner

    def _configured_mode(self) -> Mode:
        mode = get_mode(self.mode)
        return mode.with_options(**{option: getattr(self, option) for option in mode.options})

    @classmethod
    def _keywords(cls) -> list[str]:
        return keywords_of(cls)

    @abstractmethod
    def margin_defaults(self, env: BatchedEnv, given: dict[str, Any]) -> dict[str, Any]:
        """The constructor's defaults in a margin mode, `policy_kwargs` among them. Any that it lacks are skipped.

        Args:
            env: The batch of envs.
            given: The user's arguments, which win.
        """

    @abstractmethod
    def _make_players(self) -> list[Player]:
        """The players, control first."""

    @abstractmethod
    def value_heads(self) -> list[nn.Module]:
        """The networks whose last linear layer gives values, target copies included. They get the mode's start."""

    # SB3's `load` constructs with defaults and then overwrites the attributes, so all derived state is made here.
    @outside_inference_mode()
    def _setup_model(self) -> None:
        self._mode = self._configured_mode()
        # SB3 saves a tuple as a list.
        self._margin_names = tuple(self._margin_names)
        self._setup_gamma()
        self._adopt_env()
        self._setup_inputs()
        self._setup_networks()
        if isinstance(self._memory, RecurrentMemory):
            self._memory.policy = self.policy
        if self.normalize_obs:
            self.policy.obs_normalizer = ObsNormalizer(self.policy, self.device).to(self.device)
        if self._n_margins:
            self.policy.margin_scale = NamedMarginScale(self._edge(), self._n_margins, self._mode.signals)
            for head in self.value_heads():
                widen(head, self._n_margins)
        elif self._mode.is_margin:
            self.policy.margin_scale = MarginScale(self._edge())
        if (start := self._mode.initial_value) is not None:
            # The scale is that of the lowest margin, and most of several lie well above it.
            start *= 3 if self._n_margins and start > 0 else 1
            for head in self.value_heads():
                start_at(head, float(self._value_units().to_network(np.array(start)).mean()))
        if self._mode.is_margin:
            self.policy.seen = Extent(self._input_space).to(self.device)
            if self.has_critic and (start or 0) >= 0:
                self._first_bias = last_layer(self.value_heads()[0]).bias.detach().clone()
        self._units = ActionUnits(self.action_space, self.device)
        self._players = self._make_players()
        for player in self._players if self.critic_only else ():
            hide_from(player.actor, self.critic_only)

    def _is_as_built(self) -> bool:
        # The weights tell, and no count of updates, since they may have come from another model.
        if self._first_bias is None or vars(self).keys() & {"network_q", "network_value"}:
            return False
        biases = [one.bias for one in self.value_heads()[0].modules() if isinstance(one, nn.Linear)]
        return bool(biases) and th.equal(biases[-1].cpu(), self._first_bias.cpu())

    def _default_schedule(self, start: float) -> GammaSchedule | bool:
        """The schedule of a learner with sharpened units, if `gamma_anneal` is left out."""
        # With γ nearer to 1, circling for ever looks as good as arriving. The edge absorbs this much discount.
        return self._mode.keeps_pessimism or up_to(0.998, start, 0.4)

    def _edge(self) -> float | None:
        """What new networks get as `ValueUnits.edge`."""
        is_usual = bool(self.gamma_anneal and self.failure_penalty)
        return self._mode.edge if (is_usual if self.sharpen_margins is None else self.sharpen_margins) else None

    @property
    def learning_mode(self) -> Mode:
        """The `Mode` that `mode` names, with this learner's options."""
        return self._mode

    def _setup_networks(self) -> None:
        """SB3's own set-up, with our policy and no buffer."""
        # It builds both in one method, from attributes that it then saves, and offers no other way in.
        make: Any = update_wrapper(partial(self._make_policy, self.policy_class), self.policy_class, updated=())
        seed = None if self._awaits_seed else self.seed
        with swapped(self, policy_class=make, seed=seed, observation_space=self._input_space, **self._WITHOUT_BUFFER):
            super()._setup_model()  # type: ignore[safe-super]
        if self._awaits_seed and self.seed is not None and self.env is not None:
            self.env.seed(self._seed_to_go_on_with())

    def _seed_to_go_on_with(self) -> int:
        """The seed itself would bring back the starts and the noise of the first episodes."""
        return derived_seed(self.seed or 0, self._steps_learned)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        self._awaits_seed &= seed is None

    def _make_policy(
        self, cls: Any, observations: spaces.Space, actions: spaces.Space, *args: Any, **kwargs: Any
    ) -> Any:
        """The policy, given the arguments that SB3 would build it with."""
        return cls(observations, actions, *args, **kwargs)

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> Any:
        return as_batch(env, verbose, monitor_wrapper)

    def _check_spaces(self, env: BatchedEnv) -> None:
        if env.observation_space != self.observation_space or env.action_space != self.action_space:
            raise ContractError(
                f"The model observes {self.observation_space} and acts in {self.action_space}, but the env has "
                f"{env.observation_space} and {env.action_space}. Build the env as it was built for training."
            )

    def _check_env(self, env: BatchedEnv) -> None:
        if isinstance(env, TensorVecEnv) and env.device.type != self.device.type:
            raise ContractError(
                f"The env's tensors are on {env.device} and the networks on {self.device}. "
                f"Pass device='{env.device}' or leave it out, or train on env.as_numpy()."
            )
        self._check_players(env)
        if self._mode.is_margin:
            refuse_reward_wrappers(env)
            refuse_unsaved_statistics(env)
        if (self.history or self.critic_only or self.recurrent_width()) and statistics_of(find_normalizer(env)):
            raise ContractError(
                "A memory and critic_only need observations in the env's units. Take the normalising wrapper off, and "
                "leave that job to normalize_obs=True."
            )
        if self._steps_learned and self._wrapper_statistics() is None and statistics_of(find_normalizer(env)):
            raise ContractError(
                "This model learned from observations in the env's units, which the env's normalising wrapper would "
                "change. Pass the env without it, or with norm_obs=False."
            )

    def _check_players(self, env: BatchedEnv) -> None:
        if self.n_players == 1:
            refuse_game(env, type(self).__name__)

    def _adopt_env(self) -> None:
        if self.env is not None:
            self._check_env(self.env)
            if self._saved_statistics is not None:
                self.env = restore_statistics(self.env, self._saved_statistics)  # type: ignore[assignment]
            self._vec_normalize_env = find_normalizer(self.env)  # type: ignore[assignment]
            self._env_adopted = True

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Go on with another env of the same spaces and env count, of either kind.

        Args:
            env: The new env. If the model was trained behind a normalising wrapper, it gets those statistics.
            force_reset: Whether the next `learn` starts new episodes.
        """
        batch = with_critic_obs(as_batch(env, self.verbose), self.critic_only)
        self._check_spaces(batch)
        self._check_env(batch)
        self._saved_statistics = self._wrapper_statistics()
        super().set_env(batch, force_reset)  # type: ignore[arg-type]
        self._env_adopted = False
        self._adopt_env()

    def choose(self, player: Player, obs: Obs, deterministic: bool, **inputs: Any) -> th.Tensor:
        """A player's action as its actor puts it out.

        Args:
            player: The control or the disturbance.
            obs: A batch of tensors.
            deterministic: Whether to give the most likely action.
            inputs: What `actor_inputs` gave.
        """
        return player.act(obs, deterministic, **inputs)

    def _sample_actions(self, obs: Obs, deterministic: bool) -> th.Tensor:
        """The joint action as the actors put it out."""
        return join([self.choose(player, obs, deterministic) for player in self._players])

    def _env_actions(self, actions: th.Tensor) -> th.Tensor:
        """The actors' output in the env's units."""
        return self._units.from_unit(actions) if self.policy.squash_output else actions
