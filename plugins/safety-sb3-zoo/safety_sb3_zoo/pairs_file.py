"""Ranked pairs of episodes in a JSONL file."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from pydantic import BaseModel, Field, ValidationError, model_validator

import safety_sb3 as s3
from safety_sb3_zoo.episodes import Episodes

_FORM = 'Write each line as {"chosen": {"observations": [...], "actions": [...]}, "rejected": {...}}.'


class _Record(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _in_any_case(cls, data: Any) -> Any:
        return {key.strip().lower(): value for key, value in data.items()} if isinstance(data, dict) else data


class _Episode(_Record):
    observations: list[Any] = Field(min_length=1)
    actions: list[Any] = Field(min_length=1)


class _Pair(_Record):
    chosen: _Episode
    rejected: _Episode


def read_pairs(path: str | os.PathLike[str], policy: Any) -> tuple[Episodes, int]:
    """The steps of a file, and its number of pairs. Episode `2i` is chosen over episode `2i + 1`."""
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise s3.ContractError(f"{path} cannot be read: {error}. Pass a JSONL file that is saved as UTF-8.") from error
    episodes: list[Episodes] = []
    for number, line in enumerate(lines, 1):
        try:
            for _, episode in _Pair.model_validate_json(line) if line.strip() else ():
                episodes.append(_steps(episode, policy, len(episodes)))
        except ValidationError as error:
            fault = error.errors()[0]
            place = "".join(f"{key}: " for key in fault["loc"])
            raise s3.ContractError(f"{path}, line {number}: {place}{fault['msg']}. {_FORM}") from error
        except (KeyError, TypeError, ValueError) as error:
            raise s3.ContractError(
                f"{path}, line {number}: {error}. The model observes {policy.observation_space} and acts in "
                f"{policy.action_space}. Give one observation for each action, in those units."
            ) from error
    if not episodes:
        raise s3.ContractError(f"{path} holds no pair. {_FORM}")
    return Episodes.joined(episodes), len(episodes) // 2


def _steps(episode: _Episode, policy: Any, number: int) -> Episodes:
    n, space = len(episode.actions), policy.observation_space
    # The observation that the last action led to may be there too.
    if len(episode.observations) not in (n, n + 1):
        raise ValueError(f"an episode has {len(episode.observations)} observations and {n} actions")
    seen = episode.observations[:n]
    if isinstance(space, spaces.Dict):
        obs: Any = {key: _rows([one[key] for one in seen], part) for key, part in space.items()}
    else:
        obs = _rows(seen, space)
    actions = _rows(episode.actions, policy.action_space)
    if isinstance(box := policy.action_space, spaces.Box):
        slack = 1e-3 * (box.high - box.low)
        if ((actions < box.low - slack) | (actions > box.high + slack)).any():
            raise ValueError("an action is outside its bounds")
    tensor = th.as_tensor(actions, dtype=th.float32, device=policy.device)
    return Episodes(policy.obs_to_tensor(obs)[0], tensor, th.full((n,), number, device=policy.device))


def _rows(entries: list[Any], space: Any) -> np.ndarray:
    rows = np.array(entries, float).reshape(len(entries), *space.shape)
    if not np.isfinite(rows).all():
        raise ValueError("a number is missing or not finite")
    members = rows.astype(space.dtype)
    if not isinstance(space, spaces.Box) and not ((members == rows).all() and all(map(space.contains, members))):
        raise ValueError(f"an entry is no member of {space}")
    return members
