"""How a learner is described in a manifest, and rebuilt from one."""

import io
import sys
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any, ClassVar, Self

import torch as th
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
from stable_baselines3.common.utils import get_device

from safety_sb3._torch import making_float32, outside_inference_mode, widest_float
from safety_sb3._version import __version__
from safety_sb3.engine.codec import decode, encode
from safety_sb3.engine.refined import ENTRY, Refinable
from safety_sb3.errors import ContractError
from safety_sb3.files import limits
from safety_sb3.files.archive import Checkpoint, locate, open_checkpoint, write_checkpoint
from safety_sb3.files.atomic import File
from safety_sb3.files.codec import NotPlainDataError
from safety_sb3.files.moved import old_names
from safety_sb3.registry import plugins_behind
from safety_sb3.stepping.batching import AnyEnv, BatchedEnv, device_for
from safety_sb3.stepping.critic_obs import with_critic_obs
from safety_sb3.stepping.margins import as_names
from safety_sb3.tensor_env import TensorVecEnv
from safety_sb3.updates.soap import Soap


def versions() -> dict[str, str]:
    """Of the library, and of the packages that decide what it learns."""
    packages = ("stable-baselines3", "torch", "gymnasium", "numpy")
    return {"safety-sb3": __version__} | {name: version(name) for name in packages}


class Checkpointed(Refinable):
    """A learner that writes a manifest beside SB3's entries."""

    # Chosen anew on loading, or, like A2C's last two, already folded into policy_kwargs.
    _NOT_SETTINGS: ClassVar[set[str]] = {"policy", "env", "device", "_init_setup_model", "rms_prop_eps", "use_rms_prop"}
    SETTING_ATTRIBUTES: ClassVar[dict[str, str]] = {"stats_window_size": "_stats_window_size"}
    """The keywords that are kept under another name."""
    _LATER_KEYWORDS: ClassVar[tuple[str, ...]] = ()
    """Those that the first files of format 1 lack, and that None turns off."""
    SAVED_STATE: ClassVar[dict[str, str]] = {
        "num_timesteps": "num_timesteps",
        "total_timesteps": "_total_timesteps",
        "steps_learned": "_steps_learned",
        "updates": "_n_updates",
        "episodes": "_episode_num",
        "progress_remaining": "_current_progress_remaining",
        "gamma_fraction": "_gamma_fraction",
        "wrapper_statistics": "_saved_statistics",
        "time_scale": "_time_scale",
        "finds_time_scale": "_finds_time_scale",
        "record": "_episode_record",
    }
    """What training changes besides tensors: the manifest's keys, which are fixed, and the attributes behind them.

    Each subclass lists only what it adds.
    """

    _LATER_STATE = ("time_scale", "finds_time_scale", "record")
    """The keys that format 1 may lack."""

    _needs_buffer = True
    """False for a model that is loaded without an env. It gets its buffer from `set_env`."""

    @classmethod
    def _state(cls) -> dict[str, str]:
        return {key: name for base in reversed(cls.__mro__) for key, name in vars(base).get("SAVED_STATE", {}).items()}

    def _excluded_save_params(self) -> list[str]:
        derived = ["_mode", "_port", "_players", "_units", "_recent", "_in_failure", "_unlogged"]
        derived += [
            "_env_adopted",
            "_is_learning",
            "_needs_buffer",
            "_awaits_seed",
            "_memory",
            "_episode_lengths",
            "_held",
            "_first_bias",
        ]
        # Observations from a tensor env would tie the file to its device.
        episode: list[str] = ["_last_obs", "_last_original_obs"] if isinstance(self.env, TensorVecEnv) else []
        return [*super()._excluded_save_params(), *derived, *episode]

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write SB3's zip with a JSON manifest, from which `safety_sb3.load` rebuilds the model without pickle.

        Args:
            path: A file name, which gets `.zip` if it has no suffix, or an open binary file.
            exclude: As in SB3: attributes to leave out of the pickled part.
            include: As in SB3: attributes to put into the pickled part.
        """
        sb3_zip = io.BytesIO()
        self._saved_statistics = self._wrapper_statistics()
        super().save(sb3_zip, exclude, include)
        write_checkpoint(path, sb3_zip, self._manifest())

    def saved_settings(self) -> dict[str, Any]:
        """The constructor's arguments as they stand, but for the env and the device."""
        aliases = [alias for alias, cls in self.policy_aliases.items() if cls is self.policy_class]
        values: dict[str, Any] = {"policy": aliases[0] if aliases else self.policy_class}
        for name in (*self._keywords(), *self._mode.options):
            if name not in self._NOT_SETTINGS:
                values[name] = getattr(self, self.SETTING_ATTRIBUTES.get(name, name), _Unknown)
        return values

    def _manifest(self) -> dict[str, Any]:
        settings, custom = {}, []
        for name, value in self.saved_settings().items():
            try:
                settings[name] = encode(value)
            except NotPlainDataError:
                custom.append(name)
        try:
            state = {key: encode(getattr(self, attribute)) for key, attribute in self._state().items()}
        except NotPlainDataError as error:
            raise ContractError(
                f"SAVED_STATE of {type(self).__name__} lists {error}, not plain data. Keep tensors in the policy."
            ) from error
        learner = f"{self._mode.prefix}{self.algorithm}{self.n_players}P"
        return {
            "learner": learner,
            "plugins": plugins_behind(learner, self.mode),
            "class": f"{type(self).__module__}:{type(self).__qualname__}",
            "mode": self.mode,
            "algorithm": self.algorithm,
            "players": self.n_players,
            "observation_space": encode(self.observation_space),
            "action_space": encode(self.action_space),
            "n_envs": self.n_envs,
            "margin_names": list(self._margin_names),
            **({"refined": True} if self._refined else {}),
            "settings": settings,
            "custom_settings": custom,
            "state": state,
            "versions": versions(),
        }

    @classmethod
    @outside_inference_mode()
    @making_float32()
    def load(
        cls, path: File, env: AnyEnv | None = None, device: th.device | str = "auto", *args: Any, **kwargs: Any
    ) -> Self:
        """SB3's `load`. It unpickles the file, which can run code; `safety_sb3.load` does not.

        Args:
            path: A checkpoint of this class's mode, algorithm and players.
            env: An env to go on learning with.
            device: Where the networks go; by default a tensor env's device, else a GPU if there is one.
            args: As in SB3.
            kwargs: As in SB3: `custom_objects`, `force_reset`, or attributes to overwrite. A new `gamma` needs
                `gamma_anneal=False` beside it, since the saved schedule wins.
        """
        with open_checkpoint(path, sys.maxsize) as checkpoint:
            manifest = checkpoint.manifest
            if "two_stage" in manifest:
                raise ContractError(f"{path} holds a two-stage controller. Open it with safety_sb3.load.")
            mode = cls.mode if cls.has_fixed_mode() else manifest["mode"]
            if (manifest["mode"], manifest["algorithm"], manifest["players"]) != (mode, cls.algorithm, cls.n_players):
                raise ContractError(
                    f"{path} holds a {manifest['learner']}, whose values a {cls.__name__} would misread. "
                    f"Use safety_sb3.load or {manifest['learner']}.load."
                )
        batch: Any = None if env is None else cls._wrap_env(env)
        batch = with_critic_obs(batch, decode(manifest["settings"].get("critic_only")) or ())
        if widest_float(get_device(device := device_for(batch, device))) is not th.float64:
            raise ContractError(f"SB3's load would put float64 on {device}, which lacks it. Use safety_sb3.load.")
        # What was saved includes our defaults, which the caller never wrote and so cannot repeat.
        repeated, replaced = kwargs.pop("policy_kwargs", None) or {}, kwargs.get("custom_objects") or {}
        if replaced.get("policy_kwargs") is not None and "policy_kwargs" in manifest["settings"]:
            saved = decode(manifest["settings"]["policy_kwargs"])
            if replaced["policy_kwargs"].items() <= saved.items():
                kwargs["custom_objects"] = replaced | {"policy_kwargs": saved}
        with old_names():
            model = super().load(locate(path), batch, device, *args, **kwargs, _awaits_seed=True)
        if not repeated.items() <= model.policy_kwargs.items():
            raise ContractError(
                f"policy_kwargs={repeated} is not what {path} was saved with: {model.policy_kwargs}. Leave it out."
            )
        # A keyword that is newer than the file stays off, though the constructor has seen the env.
        known = {*manifest["settings"], *manifest["custom_settings"], *cls._NOT_SETTINGS, *kwargs}
        vars(model).update(dict.fromkeys(set(cls._LATER_KEYWORDS) - known))
        return model

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """SB3's `set_parameters`. Between Adam and SOAP, an optimiser starts afresh, as their states differ.

        The model is refined afterwards only if the parameters are those of a refined model.

        Args:
            load_path_or_dict: A checkpoint, or what `get_parameters` returned.
            exact_match: As in SB3.
            device: As in SB3.
        """
        given = load_path_or_dict
        if self._margin_names and not isinstance(given, dict):
            with open_checkpoint(given, sys.maxsize) as checkpoint:
                self._require_margins(as_names(checkpoint.manifest.get("margin_names")), "checkpoint")
        parameters = dict(given if isinstance(given, dict) else load_from_zip_file(given, False, device=device)[1])
        fit = self._rebuilt_fit(parameters.pop(ENTRY)) if ENTRY in parameters else None
        for name in parameters.keys() & set(self._get_torch_save_params()[0]):
            own = recursive_getattr(self, name)
            if isinstance(own, th.optim.Optimizer) and isinstance(own, Soap) != Soap.wrote(parameters[name]):
                parameters[name] = own.state_dict() | {"state": {}}
        super().set_parameters(self._with_own_parts(parameters), exact_match, device)
        self._refined, self.refinement = fit, None
        if self._controller is not None:
            # Somebody may hold it.
            self.as_controller()

    def _with_own_parts(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """The parameters, fitted to the optional parts that this learner has."""
        return parameters

    @classmethod
    def _from_checkpoint(
        cls, checkpoint: Checkpoint, env: BatchedEnv | None, device: th.device, custom: dict[str, Any]
    ) -> Self:
        manifest = checkpoint.manifest
        limits.check_arrays(manifest)
        settings = {name: decode(value) for name, value in manifest["settings"].items()} | custom
        policy, n_envs = settings.pop("policy"), manifest["n_envs"] if env is None else env.num_envs
        # An env's id can name a module for Gymnasium to import.
        for name in settings.keys() & cls._NOT_SETTINGS:
            raise ContractError(f"The manifest sets {name}, which `save` never writes. Use another copy.")
        limits.check_counts(settings, n_envs)
        model = cls(policy, None, device=device, _init_setup_model=False, **settings)
        # Some SB3 constructors add to what they are given.
        model.policy_kwargs = settings["policy_kwargs"]
        model.observation_space = decode(manifest["observation_space"])
        model.action_space = decode(manifest["action_space"])
        limits.check_spaces(model.observation_space, model.action_space)
        if env is not None:
            model._check_spaces(env := with_critic_obs(env, model.critic_only or ()))
        model.env, model.n_envs, model._awaits_seed = env, n_envs, True  # type: ignore[assignment]
        model._margin_names = as_names(manifest.get("margin_names"))
        for key, attribute in cls._state().items():
            if key in manifest["state"] or key not in cls._LATER_STATE:
                setattr(model, attribute, decode(manifest["state"][key]))
        limits.require_within("its time scale less 1", model._time_scale - 1, limits.TIME_SCALE)
        stored = {"policy": checkpoint.tensors("policy", device)}
        model._needs_buffer = env is not None
        with limits.networks_within(checkpoint.size_of_tensors()):
            model._setup_model()
        state_dicts, variables = model._get_torch_save_params()
        stored |= {name: checkpoint.tensors(name, device) for name in state_dicts if name not in stored}
        if manifest.get("refined"):
            stored[ENTRY] = checkpoint.tensors(ENTRY, device)
        model.set_parameters(stored, device=device)
        for name in variables:
            recursive_getattr(model, name).data = checkpoint.tensors("pytorch_variables", device)[name].data.to(device)
        model._reset_noise()
        return model


class _Unknown:
    """Stands for a subclass's keyword that is not kept under its own name."""
