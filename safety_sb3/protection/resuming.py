"""The folder in which `protect` keeps its work."""

import json
import os
from pathlib import Path
from typing import Any

import torch as th

from safety_sb3.errors import ContractError
from safety_sb3.files.archive import damage_reported
from safety_sb3.files.atomic import write_atomically
from safety_sb3.protection.stages import Protection
from safety_sb3.shield.provenance import describe_player, identify_env
from safety_sb3.stepping.arena import derived_seed, reseed
from safety_sb3.transitions import TransitionBatch

FORMAT_VERSION = 1
_CARRIED = "time_limit", "recovery", "working"


class Folder:
    """The networks and the steps as they were after the last whole stage, and the steps used since."""

    def __init__(self, path: str | os.PathLike[str], work: Protection) -> None:
        self._work, self._stage, self._counts = work, Path(path) / "stage.pt", Path(path) / "steps.json"
        driver = work.request.driver
        # Playing changes a driver's memory, which its description would take for another driver.
        name = type(driver).__name__ if hasattr(driver, "reset") else describe_player(driver)
        self._problem = [identify_env(work.env), name, work.request.early_end, *(work.request.size or ())]

    def save(self, n_done: int) -> None:
        """After so many stages."""
        work, memory = self._work, self._work.track.port.memory
        state = {name: getattr(work.plan, name) for name in _CARRIED} | {
            "format_version": FORMAT_VERSION,
            "problem": self._problem,
            "n_done": n_done,
            "notes": work.notes,
            "is_rough": work.is_rough,
            "is_surprised": work.is_surprised,
            "history": 0 if memory is None else memory.length,
            "n_pieces": work.fit.margins.n_pieces,
            "weights": work.fit.state_dict(),
            "steps": tuple(work.model.transitions.batch()),
            "reads_actions": work.model.reads_actions,
        }
        with write_atomically(self._stage) as file:
            th.save(state, file)  # type: ignore[arg-type]
        self.save_counts()

    def save_counts(self) -> None:
        """Steps count against the budget, and attempts against the confidence, whether or not they were finished."""
        plan = self._work.plan
        with write_atomically(self._counts) as file:
            file.write(json.dumps({"steps": plan.allowance.used, "attempts": plan.n_attempts}).encode())

    def restore(self) -> int:
        """Bring the work up to date. Returns the stages that are done."""
        work, plan = self._work, self._work.plan
        with damage_reported(self._stage.parent, "folder of protect"):
            if self._counts.exists():
                counts = json.loads(self._counts.read_bytes())
                plan.allowance.used, plan.n_attempts = plan.allowance.used + counts["steps"], counts["attempts"]
            if not self._stage.exists():
                return 0
            state: Any = th.load(self._stage, weights_only=True)
            if state["format_version"] != FORMAT_VERSION:
                raise ContractError(f"{self._stage} is in a later format. Upgrade safety_sb3.")
            if state["problem"] != self._problem:
                raise ContractError(
                    f"{self._stage.parent} holds work on {state['problem']}, and this call is for {self._problem}. "
                    "Pass another folder."
                )
            vars(plan).update({name: state[name] for name in _CARRIED})
            plan.time_limit, work.notes = work.request.horizon or plan.time_limit, state["notes"]
            work.build(state["history"], state["is_rough"])
            work.fit.keep_pieces([*range(state["n_pieces"])], 1.0)
            work.fit.load_state_dict(state["weights"])
            work.model.transitions.add(TransitionBatch(*state["steps"]))
            work.model.reads_actions, work.is_surprised = state["reads_actions"], state["is_surprised"]
        work.model.is_fitted = work.teacher.has_value = state["n_done"] > 1
        if state["n_done"] > 1:
            work.freeze()
        plan.extend()
        # The seed itself would bring back the first episodes.
        reseed(work.env, derived_seed(work.request.seed, plan.allowance.used))
        return state["n_done"]
