"""Learn the fallback and its value where the model is rough: in short, noisy stretches that begin at real states."""

from copy import deepcopy

import torch as th

from safety_sb3.networks.fitted import Chooser
from safety_sb3.protection.teaching import Teacher
from safety_sb3.refinement.descent import Descent, in_batches, nearness, some_rows
from safety_sb3.refinement.imagination import climb
from safety_sb3.refinement.values import fit_q

_STEPS, _STRETCHES, _RESCORE = 32, 128, 25
_RATE, _FOLLOWING = 2e-3, 0.2
"""The learning rate, and the share by which the value at a stretch's end follows the learned one in an update."""
_TREMOR = 0.14
"""Of the noise on the fallback's actions, in the unit box. One draw changes each step, and one lasts the stretch."""
_PENALTY = 0.5
"""A failure counts as a margin this far below 0."""
_WARINESS = 4.0
"""β in the value `-log E[exp(-β · outcome)] / β`. A tenth of the risk of failing is thus worth about 0.6."""
_LEAST_CREDIT, _MOST_CREDIT = 0.001, 0.02
"""An outcome rises by the credit for each step that it lies ahead. A discount would instead hide a slow fall."""
_EDGE = 0.2
"""The value around which it matters most, half of a usual threshold."""


class Rehearsal(Teacher):
    """Each stretch ends in the value itself, so the model's errors, played as noise, have little time to grow."""

    _descents: dict[int, Descent]
    _credit = _MOST_CREDIT

    def teach(self, horizon: int, fallback: float, value: float) -> None:
        """One round. `value` is the share of the learning rate's fall that it goes through."""
        fit, budget = self._fit, self._budget
        self._model.learn_noise(_STEPS)
        self._model.learn_doubt()
        if not hasattr(self, "_descents"):
            self._descents = {i: Descent(actor.parameters(), _RATE, 0.9) for i, actor in enumerate(self._actors)}
            self._valuing, self._later = Descent(fit.outcomes.parameters(), _RATE, 0.9), deepcopy(fit.outcomes)
        real, n_updates = self._real_states(), budget.updates(400 * fallback)
        ends = [real[0][:1]]
        for update in budget.counted("Learning the fallback", n_updates):
            if update % _RESCORE == 0:
                (starts, priority), ends = self._candidates(real, th.cat(ends)), ends[:1]
            ends.append(self._update(starts[th.multinomial(priority, _STRETCHES, True)], value * update / n_updates))
        self.has_value = True
        fit_q(fit, self._model, budget, 0.2)

    @th.no_grad()
    def _candidates(self, real: tuple[th.Tensor, th.Tensor], ends: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Starts, and how much each deserves to be drawn. It also moves the credit."""
        fit, (states, actions) = self._fit, real
        # The newest steps show where the filter goes now, and the ends of stretches where the fallback does.
        newest = slice(-min(len(states), 40_000), None)
        pushed = self._pushed(*real, 4000), self._pushed(states[newest], actions[newest], 2000)
        starts = th.cat([*pushed, ends[some_rows(ends, 1500)]])
        said = in_batches(fit.outcomes, starts).amin(1)
        # A wary value that rests on itself can sink until all looks lost. More credit brings it back.
        margins = fit.margins(pushed[0], actions[some_rows(actions, len(pushed[0]))]).amin(1)
        has_sunk = said[: len(margins)].quantile(0.75) < 0.6 * margins.quantile(0.75)
        self._credit = min(max(self._credit * (1.3 if has_sunk else 0.8), _LEAST_CREDIT), _MOST_CREDIT)
        return starts, nearness(said - _EDGE, 0.3) + 0.15

    def _play(self, states: th.Tensor, nudges: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The states, one more than there are steps, and the steps' margins."""
        fit, visited, taken = self._fit, [states], []
        draws = th.randn_like(states.expand(_STEPS, -1, -1)) + self._model.lasting * th.randn_like(states)
        for nudge, draw in zip(nudges.unbind(), draws, strict=True):
            actions = th.cat([actor(states) for actor in self._actors], 1) + nudge
            actions = actions + (actions.clamp(-1, 1) - actions).detach()
            states = (fit.dynamics(states, actions) + draw * self._model.deviations(states, actions)).clamp(
                *self._bounds
            )
            visited.append(states)
            taken.append(actions)
        path, actions = th.stack(visited), th.stack(taken)
        # The doubt changes slowly, and costs more than a step.
        discount = self._discount(path[:-1:4], actions[::4]).repeat_interleave(4, 0)
        return path, fit.margins(path[1:], actions) - discount

    def _update(self, starts: th.Tensor, progress: float) -> th.Tensor:
        """Returns the ends of the stretches that did not fail."""
        nudges = self._tremor(len(starts)).requires_grad_()
        path, margins = self._play(starts, nudges)
        is_broken, later = margins.detach() < 0, self._later(path[-1])
        fails, penalised, backwards = is_broken.any(2, keepdim=True), margins - _PENALTY * is_broken, []
        # The floor passes the gradient on, which shows the way out of a lost state.
        later = later + (later.clamp(min=-_PENALTY) - later).detach()
        for failed, margin in zip(fails.unbind()[::-1], penalised.unbind()[::-1], strict=True):
            backwards.append(later := th.where(failed, margin, th.minimum(margin, later + self._credit)))
        outcomes, n_failed = th.stack(backwards[::-1]), fails[..., 0].cumsum(0)
        is_on, states = n_failed == fails[..., 0], path[:-1].detach()
        lowest = -(-8 * outcomes[::4]).logsumexp(2) / 8
        weights = nearness(lowest.detach() - _EDGE, 0.5) * is_on[::4]
        slopes = th.autograd.grad(lowest, nudges, weights)[0].nan_to_num(0, 0, 0)
        climb(self._actors, self._descents, states, slopes, th.ones_like(starts[:, 0]), progress)
        # Later states have too little of the stretch ahead of them.
        early = is_on[: _STEPS // 2]
        self._learn_value(states[: len(early)][early], outcomes.detach()[: len(early)][early], progress)
        return path[-1].detach()[n_failed[-1] == 0]

    def _tremor(self, n: int) -> th.Tensor:
        sizes = [_TREMOR * (not isinstance(one, Chooser)) for one in self._actors for _ in one.unclipped.last.bias]
        size = self._fit.level.new_tensor(sizes)
        return size * (th.randn_like(size.expand(_STEPS, n, -1)) + th.randn_like(size.expand(n, -1)))

    def _learn_value(self, states: th.Tensor, outcomes: th.Tensor, progress: float) -> None:
        for _ in range(2):
            said, wanted = self._fit.outcomes(states[i := some_rows(states, 768)]), outcomes[i]
            with th.no_grad():
                # The slope of exp(x) - x, a loss that is least at the wary mean. The cap keeps a step from exploding.
                slope = (_WARINESS * (said - wanted)).clamp(max=3).exp() - 1
                weight = nearness(th.minimum(said, wanted).clamp(min=0), 0.5) + 0.05
            self._valuing.step((said * slope * weight).mean(), progress)
        for follower, leader in zip(self._later.parameters(), self._fit.outcomes.parameters(), strict=True):
            follower.detach().lerp_(leader.detach(), _FOLLOWING)
