"""Turns each `keywords` block into a table of a learner's keywords, from its docstrings and from a built learner."""

import inspect
import re
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

from stable_baselines3.common.utils import FloatSchedule

import safety_sb3 as s3
from safety_sb3.engine.keywords import keywords_of

_LEFT_OUT = {"_init_setup_model", "mode"}
"""The first is SB3's own, and the second is fixed by the class's name."""
_DIFFERS_FROM_SB3 = {
    "gamma": "The discount. By default it is where `gamma_anneal` starts.",
    "learning_rate": "A number, which stays constant, or a function of the share of training that remains.",
    "n_steps": "PPO and A2C: the steps of each env in a rollout. SAC and DQN: the steps that a target spans.",
    "optimize_memory_usage": "Refused if true, since it overwrites final observations.",
    "replay_buffer_class": "`ReachAvoidReplayBuffer` or a subclass, such as `HindsightReplayBuffer`.",
    "rollout_buffer_class": "A subclass of the mode's [rollout buffer](buffers.md).",
    "terminal_type": 'ReachAvoid only. The value of a step that ends an episode: `min(l, g)` for `"all"`, or `"g"`.',
}
_FOLLOWS_THE_ENV = {"ctrl_action_dim", "device", "replay_buffer_class", "rollout_buffer_class", "target_entropy"}
"""For these, the value on one env would mislead, so the signature's default is shown."""
_OURS = re.compile(r"^    (\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)
_SB3S = re.compile(r"^:param (\w+): (.*(?:\n .*)*)", re.MULTILINE)


def on_page_markdown(markdown: str, **_: Any) -> str:
    """MkDocs calls this with each page's source."""
    return re.sub(
        r"```keywords\n(\w+)\n```",
        lambda block: f'<div class="keywords" markdown>\n\n{table(block[1])}\n\n</div>',
        markdown,
    )


def table(kind: str) -> str:
    """The Markdown table for an algorithm and its players, such as `"SAC1P"`."""
    env = s3.make_tensor_env(
        "safety_sb3/Dubins-v0", 64, discrete=kind.startswith("DQN"), disturbance=0.5 * kind.endswith("2P")
    )
    classes = [s3.get_learner(mode + kind) for mode in ("Safety", "ReachAvoid")]
    safety, reach_avoid = (_defaults(cls("MlpPolicy", env)) for cls in classes)
    meanings = _meanings(classes[1]) | _DIFFERS_FROM_SB3
    rows = ["| Keyword | Meaning and default |", "|---|---|"]
    for name, theirs in reach_avoid.items():
        default = safety.get(name, theirs)
        if default != theirs:
            default += f"; for ReachAvoid {theirs}"
        rows.append(f"| `{name}` | {meanings[name].rstrip('.')}.<br>*Default:* {default} |")
    return "\n".join(rows)


def _meanings(cls: type) -> dict[str, str]:
    """Each keyword's description, from the most derived class that has one."""
    found = {}
    for base in reversed(cls.__mro__):
        text = inspect.cleandoc(base.__doc__ or "")
        found |= dict(_SB3S.findall(text)) | dict(_OURS.findall(text))
    # SB3's descriptions point into its own manual, with Sphinx's markup.
    plain = {name: re.sub(r"\.? See :ref:.*", "", " ".join(text.split())) for name, text in found.items()}
    return {name: re.sub("^[a-z]", lambda first: first[0].upper(), text) for name, text in plain.items()}


def _defaults(model: Any) -> dict[str, str]:
    """SB3's keywords come first, and then those of each subclass."""
    declared = {}
    for base in reversed(type(model).__mro__):
        declared |= {name: one.default for name, one in inspect.signature(base.__init__).parameters.items()}
    chosen = model.margin_defaults(model.env, {"policy_kwargs": {}}) | model.saved_settings()
    values = declared | {name: value for name, value in chosen.items() if name not in _FOLLOWS_THE_ENV}
    names = {*keywords_of(type(model)), *model.learning_mode.options} - _LEFT_OUT
    shown = {name: f"`{_written(value)}`" for name, value in values.items() if name in names}
    return shown | dict.fromkeys(("policy", "env"), "none; it is required")


def _written(value: Any) -> str:
    """As a user would type it."""
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, FloatSchedule):
        return _written(value(1.0))
    if isinstance(value, Enum):
        return repr(value.value)
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_written(item)}" for key, item in value.items()) + "}"
    if is_dataclass(value):
        return f"{type(value).__name__}({', '.join(f'{key}={_written(item)}' for key, item in vars(value).items())})"
    if isinstance(value, tuple):
        return f"({', '.join(map(_written, value))})" if value else "()"
    return repr(value)
