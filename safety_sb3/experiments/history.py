"""A run's metrics, as CSV and as TensorBoard events."""

import csv
import io
import time
import warnings
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from safety_sb3.errors import ContractError
from safety_sb3.files.atomic import write_atomically

STEPS, SECONDS = "time/total_timesteps", "time/training_seconds"
TABLE, EVENTS = "metrics.csv", "tensorboard"
SPARE = "metrics.new.csv"
"""Stands in for the table while another program holds that open."""
_SINCE_RESUMING = ("time/time_elapsed", "time/iterations")

Row = dict[str, float]


def read_rows(folder: Path, count: int | None = None) -> list[Row]:
    """The first `count` rows of a run's table, or all, without their empty cells."""
    table = folder / (SPARE if (folder / SPARE).exists() else TABLE)
    if count == 0 or not table.exists():
        return []
    with table.open(encoding="utf-8-sig", newline="") as file:
        try:
            rows = list(csv.DictReader(file))[:count]
            return [
                {STEPS: float(row[STEPS])} | {key: float(cell) for key, cell in row.items() if cell} for row in rows
            ]
        except (csv.Error, KeyError, TypeError, ValueError) as error:
            raise ContractError(
                f"{table} is not as the run wrote it ({error!r}). Restore it, or move it away."
            ) from error


class History(KVWriter):
    """Takes what a learner logs. It begins by dropping all but the first `count` rows, which a checkpoint has seen."""

    def __init__(self, folder: Path, count: int) -> None:
        self._folder, self.rows, self._logged = folder, read_rows(folder, count), Row()
        earlier = list((folder / EVENTS).glob("events.out.tfevents.*"))
        self._events = folder / EVENTS / f"events.out.tfevents.{time.time_ns()}"
        with write_atomically(self._events.with_name("next.partial")) as file:
            # A TensorBoard that is already watching forgets what follows a START event's step.
            beginning = Event(wall_time=time.time(), file_version="brain.Event:2")
            restart = Event(wall_time=time.time(), step=0, session_log={"status": "START"})
            file.write(_records([beginning, restart, *map(_event, self.rows)]))
        self._events.with_name("next.partial").replace(self._events)
        for path in earlier:
            path.unlink()
        self._write_table()

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        numbers = {key: value for key, value in key_values.items() if isinstance(value, Real | np.number)}
        self._logged |= {key: float(value) for key, value in numbers.items() if key not in _SINCE_RESUMING}

    def add_row(self, steps: int, seconds: float) -> None:
        """Store all that has been logged since the last row. A step has one row."""
        row, self._logged = self._logged | {STEPS: steps, SECONDS: round(seconds, 3)}, {}
        earlier = self.rows.pop() if self.rows and self.rows[-1][STEPS] == steps else {}
        self.rows.append(earlier | row)
        self._write_table()
        with self._events.open("ab") as file:
            file.write(_records([_event({key: row[key] for key in row.keys() - earlier.keys()} | {STEPS: steps})]))

    def _write_table(self) -> None:
        # Whole each time, since a column can appear late, and so that no crash leaves half a line.
        others = sorted({key for row in self.rows for key in row} - {STEPS, SECONDS})
        text = io.StringIO()
        writer = csv.DictWriter(text, [STEPS, SECONDS, *others], lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: f"{value:.12g}" for key, value in row.items()} for row in self.rows)
        table, spare = self._folder / TABLE, self._folder / SPARE
        try:
            _write(table, text.getvalue())
        except PermissionError:
            # Windows lets no file be replaced while a spreadsheet has it open.
            is_news = not spare.exists()
            _write(spare, text.getvalue())
            if is_news:
                warnings.warn(
                    f"{table} cannot be replaced, as when it is open in a spreadsheet. Until it is closed, the "
                    f"metrics go to {SPARE}.",
                    stacklevel=1,
                )
        else:
            spare.unlink(missing_ok=True)


def _write(path: Path, text: str) -> None:
    with write_atomically(path) as file:
        file.write(text.encode())


def _event(row: Row) -> Event:
    values = [Summary.Value(tag=key, simple_value=value) for key, value in row.items() if key != STEPS]
    return Event(wall_time=time.time(), step=int(row[STEPS]), summary=Summary(value=values))


def _records(events: list[Event]) -> bytes:
    # TensorBoard's own writer has a thread, in which a full disk would go unnoticed.
    writer = RecordWriter(buffer := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
