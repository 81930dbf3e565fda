"""The one bar of `protect`."""

from tqdm.auto import tqdm


class Progress:
    """It shows the job, the env steps used, and the time left by the share of the usual work that is done.

    It also stands in for the bar of a `Budget`, whose jobs are parts of a stage.
    """

    def __init__(self, is_shown: bool | None) -> None:
        form = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, about {remaining} left{postfix}"
        hidden = None if is_shown is None else not is_shown
        self.bar = tqdm(total=1.0, disable=hidden, leave=False, bar_format=form, smoothing=0)
        self._goal, self._n_steps, self._tick = 0.0, 0, 0.0

    def begin_stage(self, first: float, last: float) -> None:
        """A stage that usually spans these shares of the time."""
        self.bar.update(first - self.bar.n)
        self._goal = last

    def say(self, sentence: str) -> None:
        """Print it above the bar, if that is shown."""
        if not self.bar.disable:
            self.bar.write(sentence)

    def set_description(self, job: str, refresh: bool = False) -> None:
        """Name the present job."""
        self.bar.set_description_str(job, refresh)

    def reset(self, total: int) -> None:
        """A job of so many updates begins. It is taken to be a third of what is left of the stage."""
        self._tick = (self._goal - self.bar.n) / 3 / total

    def update(self) -> None:
        """One of them is done."""
        self.bar.update(self._tick)

    def stepped(self, n: int) -> None:
        """The env has taken `n` steps."""
        self._n_steps += n
        self.bar.set_postfix_str(f"{self._n_steps:,} env steps", refresh=False)
        self.bar.update((self._goal - self.bar.n) * min(n / 500_000, 0.01))
