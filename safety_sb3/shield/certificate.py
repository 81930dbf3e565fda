"""What `certify` proved, tied to the one thing that it was proved for."""

import json
import math
import os
from dataclasses import asdict, dataclass, field, fields
from decimal import ROUND_CEILING, Context, Decimal
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from safety_sb3._percent import exact_percent, percent
from safety_sb3.controller import Controller, as_controller, design_fingerprint
from safety_sb3.errors import ContractError
from safety_sb3.files.atomic import write_atomically
from safety_sb3.shield.provenance import describe_call

FORMAT_VERSION = 3
_FIRST_ABSENT = {1: "filter", 2: "early_end"}
"""For each earlier format, the first attribute that it may lack."""
_MAX_BYTES = 2**24


@dataclass(frozen=True)
class Certificate:
    """With `confidence`, at most `failure_bound` of the starts valued at or above `start_level` fail within `horizon`.

    It is a statement about the simulator's start distribution, and about no single state. Print it for the full claim.
    One of an earlier format has None in the attributes that it lacks.

    Attributes:
        threshold: The level of the value, in the margins' units.
        failure_bound: The exact binomial bound on the failure rate; at most `epsilon`.
        coverage: The share of the sampled starts that lay at or above the threshold.
        epsilon: The failure rate that was asked for.
        confidence: The probability with which the procedure gives no wrong certificate.
        horizon: The steps within which failures were counted.
        failure: What was counted as one.
        nominal: The controller that drove behind the filter; None if the model's own controller drove.
        latch: Whether that filter latched.
        adversary: Who played the disturbance.
        starts: A description of the env whose `reset` gave the starts.
        n_episodes: The starts drawn for the proof.
        n_certified: Those at or above the threshold.
        n_failures: Those of them that failed.
        n_ended_early: Those of them that the env ended before the horizon without a failure. They count as safe,
            so if there are any, the certificate vouches for nothing unless `early_end` is `"safe"`.
        n_selection: The other starts, which were used to choose the threshold.
        seed: The seed, if one was given.
        learner: The model's class.
        weights_sha256: The hash of its weights and statistics.
        filter: The filter's class; None if there was none.
        settings: The filter's arguments besides the threshold and the latch.
        design_sha256: The hash of all else that decides the model's answers, such as activations and action bounds.
        env: The simulator, its parameters and its wrappers, as `with_filter` compares them.
        driver_share: The share of the steps on which the filter let `nominal` through unchanged.
        n_late_failures: The episodes that reached `g < 0` in the second half of the horizon. If there are any, expect
            more in a longer run.
        early_end: What it meant when the env ended an episode with `g >= 0`; None if nothing was said.
        witness: For a filter that runs your code, some inputs and what the code made of them.
        start_level: The starts valued at or above this are covered. It is the threshold, unless `protect` proved more.
    """

    threshold: float
    failure_bound: float
    coverage: float
    epsilon: float
    confidence: float
    horizon: int
    failure: str
    nominal: str | None
    latch: bool
    adversary: str
    starts: str
    n_episodes: int
    n_certified: int
    n_failures: int
    n_ended_early: int
    n_selection: int
    seed: int | None
    learner: str
    weights_sha256: str
    filter: str | None = None
    settings: dict = field(default_factory=dict, hash=False)
    design_sha256: str | None = None
    env: str | None = None
    driver_share: float | None = None
    n_late_failures: int | None = None
    early_end: str | None = None
    witness: dict | None = field(default=None, hash=False, repr=False)
    start_level: float = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.start_level is None:
            object.__setattr__(self, "start_level", self.threshold)
        for one in fields(self):
            value, kind = getattr(self, one.name), one.type
            is_usable = isinstance(value, kind) or (type(value) is int and isinstance(0.0, kind))  # type: ignore[arg-type]
            is_usable &= isinstance(value, bool) == (kind is bool)
            if not is_usable or (isinstance(value, float) and not math.isfinite(value)):
                raise ContractError(f"A certificate's {one.name} cannot be {value!r}. Use one that certify made.")
        if self.nominal is not None and self.filter is None:
            # Format 1 knew no other.
            object.__setattr__(self, "filter", "ValueFilter")

    def __str__(self) -> str:
        meaning = "count as safe" if self.early_end else "may be crashes, so this claim is void"
        bound = Context(3, ROUND_CEILING).plus(Decimal(repr(float(self.failure_bound))))
        drove = "" if self.driver_share is None else f"; it drove {percent(self.driver_share)} of the steps unchanged"
        shown = {"threshold": self.threshold} if self.threshold != self.start_level else {}
        shown |= {name: value for name, value in self.settings.items() if value is not None}
        rows = {
            "failure": self.failure,
            "driver": "the learned policy, with no filter" if self.nominal is None else f"{self.nominal}{drove}",
            "filter": self.filter and "a latching " * self.latch + describe_call(self.filter, **shown),
            "adversary": self.adversary,
            "starts": self.starts,
            "coverage": f"{percent(self.coverage)} of them",
            "sample": f"{self.n_failures:,} of {self.n_certified:,} failed, out of {self.n_episodes:,} drawn"
            + f"; {self.n_selection:,} others chose the threshold" * bool(self.n_selection),
            "over time": self.n_late_failures is not None and trend(self.n_late_failures),
            "cut short": self.n_ended_early and f"{self.n_ended_early:,} were ended early by the env, and {meaning}",
            "weights": f"{self.learner}, sha256 {self.weights_sha256[:16]}",
        }
        claim = (
            f"With {exact_percent(self.confidence)} confidence, at most {exact_percent(float(bound))} of the starts "
            f"valued >= {self.start_level:.6g} fail within {self.horizon} steps."
        )
        return "\n".join([claim, *(f"  {name:<12}{text}" for name, text in rows.items() if text)])

    def check(self, model: Any) -> None:
        """Raise a `ContractError` unless this certificate vouches for the model as it is now.

        Args:
            model: A learner or a `Controller`. Saving and loading keeps its weights; any further training changes them.
        """
        self._require_made_for(model)
        if self.n_ended_early and self.early_end != "safe":
            raise ContractError(
                f"This certificate counts as safe {self.n_ended_early:,} episodes that the env ended with g >= 0, and "
                "nobody said that they are. If they are crashes, certify again with early_end='failure'. If they are "
                "landings or finished jobs, use dataclasses.replace(certificate, early_end='safe'), and save that."
            )

    def _require_made_for(self, model: Any) -> None:
        controller: Controller = as_controller(model, "A certificate")
        if (found := controller.fingerprint()) != self.weights_sha256:
            raise ContractError(
                f"The certificate is for other weights ({self.weights_sha256[:16]}) than this model's ({found[:16]}). "
                "Load the model that was certified, or certify this one."
            )
        if self.design_sha256 not in (None, design_fingerprint(controller)):
            raise ContractError(
                "The certificate is for these weights, but with other activations, action bounds or settings than this "
                "model has. Load the model as it was certified, or certify this one."
            )

    def to_json(self) -> str:
        """The certificate as the text that `save` writes."""
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes, source: Any = "The text") -> Self:
        """The inverse of `to_json`, for this format or an earlier one.

        Args:
            text: The JSON.
            source: Where it came from, for an error to name.
        """
        try:
            data: Any = json.loads(text)
            if (version := data.pop("format_version")) not in range(1, FORMAT_VERSION + 1):
                raise ContractError(
                    f"{source} is in certificate format {version!r}, and this version reads up to format "
                    f"{FORMAT_VERSION}. Upgrade safety_sb3."
                )
            needed = takewhile(lambda name: name != _FIRST_ABSENT.get(version), (one.name for one in fields(cls)))
            return cls(**data | {name: data[name] for name in needed})
        except ContractError:
            raise
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ContractError(f"{source} is damaged or no certificate ({error!r}). Use another copy.") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON.

        Args:
            path: The file to write, under exactly this name.
        """
        with write_atomically(path) as file:
            file.write(f"{self.to_json()}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Any = None) -> Self:
        """Read a saved certificate, of this format or an earlier one.

        Args:
            path: A file written by `save`.
            model: If given, a certificate for another model is refused.
        """
        with Path(path).open("rb") as file:
            certificate = cls.from_json(file.read(_MAX_BYTES), path)
        if model is not None:
            cls._require_made_for(certificate, model)
        return certificate


def trend(n_late_failures: int) -> str:
    """Whether failures had stopped, from those in the second half of the horizon."""
    if not n_late_failures:
        return "no failure came in the second half of the horizon"
    return f"failures are still arriving: {n_late_failures:,} in the second half, so expect more in a longer run"
