"""What `certify` proved, tied to the weights that it was proved for."""

import json
import math
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from safety_sb3.controller import as_controller
from safety_sb3.errors import ContractError
from safety_sb3.files.atomic import write_atomically

FORMAT_VERSION = 1
_MAX_BYTES = 2**20


@dataclass(frozen=True)
class Certificate:
    """With `confidence`, at most `failure_bound` of the starts valued at or above `threshold` fail within `horizon`.

    It is a statement about the simulator's start distribution, and about no single state. Print it for the full claim.

    Attributes:
        threshold: The level of the value, in the margins' units.
        failure_bound: The exact binomial bound on the failure rate; at most `epsilon`.
        coverage: The share of the sampled starts that lay at or above the threshold.
        epsilon: The failure rate that was asked for.
        confidence: The probability with which the procedure gives no wrong certificate.
        horizon: The steps within which failures were counted.
        failure: What was counted as one.
        nominal: The name of the controller that drove behind the filter; None if the model's own controller drove.
        latch: Whether that filter latched.
        adversary: Who played the disturbance.
        starts: A description of the env whose `reset` gave the starts.
        n_episodes: The starts drawn for the proof.
        n_certified: Those at or above the threshold.
        n_failures: Those of them that failed.
        n_ended_early: Those of them that the env ended before the horizon without a failure. They count as safe.
        n_selection: The other starts, which were used to choose the threshold.
        seed: The seed, if one was given.
        learner: The model's class.
        weights_sha256: The hash of its weights and statistics.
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

    def __post_init__(self) -> None:
        for field in fields(self):
            value, kind = getattr(self, field.name), int | float if field.type is float else field.type
            is_usable = isinstance(value, kind) and isinstance(value, bool) == (field.type is bool)  # type: ignore[arg-type]
            if not is_usable or (field.type is float and not math.isfinite(value)):
                raise ContractError(f"A certificate's {field.name} cannot be {value!r}. Use one that certify made.")

    def __str__(self) -> str:
        filtered = f"{self.nominal}, behind a {'latching ' * self.latch}value filter at this threshold"
        return "\n".join(
            [
                f"With {100 * self.confidence:g}% confidence, at most {100 * self.failure_bound:.3g}% of the starts "
                f"valued >= {self.threshold:.4g} fail within {self.horizon} steps.",
                f"  failure     {self.failure}",
                f"  controller  {'the learned one' if self.nominal is None else filtered}",
                f"  adversary   {self.adversary}",
                f"  starts      {self.starts}",
                f"  coverage    {self.coverage:.1%} of them",
                f"  sample      {self.n_failures:,} of {self.n_certified:,} failed, out of {self.n_episodes:,} drawn; "
                f"{self.n_selection:,} others chose the threshold",
                *[f"  cut short   {self.n_ended_early:,} were ended early by the env, and count as safe"]
                * bool(self.n_ended_early),
                f"  weights     {self.learner}, sha256 {self.weights_sha256[:16]}",
            ]
        )

    def check(self, model: Any) -> None:
        """Raise a `ContractError` unless this certificate was made for the model as it is now.

        Args:
            model: A learner or a `Controller`. Saving and loading keeps its weights; any further training changes them.
        """
        if (found := as_controller(model, "A certificate").fingerprint()) != self.weights_sha256:
            raise ContractError(
                f"The certificate is for other weights ({self.weights_sha256[:16]}) than this model's ({found[:16]}). "
                "Load the model that was certified, or certify this one."
            )

    def to_json(self) -> str:
        """The certificate as the text that `save` writes."""
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON.

        Args:
            path: The file to write, under exactly this name.
        """
        with write_atomically(path) as file:
            file.write(f"{self.to_json()}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Any = None) -> Self:
        """Read a saved certificate.

        Args:
            path: A file written by `save`.
            model: If given, a certificate for other weights is refused.
        """
        with Path(path).open("rb") as file:
            text = file.read(_MAX_BYTES)
        try:
            data: Any = json.loads(text)
            if (version := data.pop("format_version")) != FORMAT_VERSION:
                raise ContractError(
                    f"{path} is in certificate format {version!r}, and this version reads format {FORMAT_VERSION}. "
                    "Upgrade safety_sb3."
                )
            certificate = cls(**data)
        except ContractError:
            raise
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ContractError(f"{path} is damaged or no certificate ({error!r}). Use another copy.") from error
        if model is not None:
            certificate.check(model)
        return certificate
