"""The mixin that turns an algorithm into its ReachAvoid learner."""

from safety_sb3.backups import REACH_AVOID


class ReachAvoidMixin:
    """Selects the reach-avoid backup. List it before the algorithm: `class Mine(ReachAvoidMixin, AbstractSAC1P)`.

    The env must report the target margin `l`, as `info["l_x"]` or as the fifth result of `step_tensor`. The critic
    starts below `min(l, g)`, so a state is valued positive only once play has given a reason for it.

    Attributes:
        terminal_type: A constructor keyword. The value of a step that ends its episode: `min(l, g)` for `"all"`, the
            default, and `g` for `"g"`. With `"g"`, every ending outside the failure set counts as a win.
    """

    mode: str = REACH_AVOID
    terminal_type: str
