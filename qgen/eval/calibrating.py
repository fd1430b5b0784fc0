"""Judging calibrated rounding, one block of the model at a time, so that an interrupted run can resume."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from qgen.checkpoints.resuming import Progress
from qgen.checkpoints.staging import Ranks
from qgen.converting import Calibrator, fingerprint
from qgen.eval.quality import Judge, Trial, Weights
from qgen.models.blockwise import Advance
from qgen.runtime.core.scheme import Scheme
from qgen.streaming import Streamed


@contextlib.contextmanager
def judge(
    streamed: Streamed,
    windows: Sequence[Tensor],
    calibration: Sequence[Tensor],
    activations: Scheme | None,
    backend: str | None,
    trials: Sequence[Trial],
    ranks: Ranks,
    advance: Advance,
) -> Iterator[Judge]:
    """What is finished stays in the cache after a failure."""
    texts = fingerprint(windows), fingerprint(calibration)
    settings = [*texts, streamed.device.type, activations.key if activations else "", *map(_name, trials)]
    with Progress(None, streamed.plan.source, settings, ranks) as progress, streamed.around():
        yield _Calibrating(
            Calibrator(streamed, calibration, progress, advance), windows, activations, backend
        )


def _name(trial: Trial) -> str:
    return " ".join([*(each.key if each else "plain" for each in trial[:2]), str(trial.calibrated)])


class _Calibrating(Judge):
    def __init__(
        self,
        calibrator: Calibrator,
        windows: Sequence[Tensor],
        activations: Scheme | None,
        backend: str | None,
    ) -> None:
        streamed = calibrator.streamed
        super().__init__(streamed.model, [each.to(streamed.device) for each in windows], activations, backend)
        self.calibrator, self.blocks, self.chosen = calibrator, streamed.blocks, streamed.chosen
        self._last: tuple[Scheme, Weights] | None = None

    def _sums(self, trial: Trial, advance: Callable[[float], None]) -> Tensor:
        progress, name = self.calibrator.progress, _name(trial)
        if name in (judged := progress.done("judged")):
            advance(1)
            return judged[name]  # type: ignore[no-any-return]
        progress.add("judged", {name: (sums := super()._sums(trial, advance))})
        return sums

    def _loaded(self, block: str) -> contextlib.AbstractContextManager[Any]:
        return self.calibrator.streamed.loaded(block)

    def _weights(self, trial: Trial) -> Weights:
        assert trial.weights
        if not trial.calibrated:
            return self.calibrator.weights(trial.weights, False)[0]
        if not self._last or self._last[0] != trial.weights:
            if self._last:  # the disk holds one scheme's weights at a time
                self.calibrator.progress.drop(self._last[0].key)
            weights, notes = self.calibrator.weights(trial.weights, True)
            self._last = trial.weights, weights
            for note in notes:
                warnings.warn(f"{trial.weights}: {note}", stacklevel=1)
        return self._last[1]
