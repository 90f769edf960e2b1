"""One column made ready for the search: on the scale that suits it, and less its seasons."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bayes_kfam._util.arrays import Array, spread
from bayes_kfam.change.search.clock import Clock
from bayes_kfam.change.search.seasons import Seasons, SeasonSearch
from bayes_kfam.change.search.segments import Segment, SegmentModel, steadied
from bayes_kfam.change.steps import mostly_tied
from bayes_kfam.change.wording import INTERVAL

_TRANSFORM_COST = 4.0  # in log evidence: the data's own scale is easier to read
_OFFSET = 3 / 8  # Anscombe's, which evens the spread of counts


@dataclass(frozen=True, eq=False)
class Column:
    """`transform` is "", "logarithm" or "square root", and `size` divides what it gives.

    A `tied` column, such as a flag, is too far from normal for the segment model, and is left to
    the scan of ranks. `pattern` is the seasons', in the model's units.
    """

    name: str
    values: Array
    transform: str
    size: float
    resolution: float
    pattern: Array
    periods: list[float]
    model: SegmentModel
    tied: bool

    @classmethod
    def of(
        cls, name: str, values: Array, clock: Clock, rng: np.random.Generator, *, dependent: bool
    ) -> "Column":
        tied = mostly_tied(values) or bool(np.mean(np.diff(values) == 0) > 0.9)
        calendar = [steps for steps in clock.calendar.values() if steps >= 2]
        options: list[tuple[float, str, SeasonSearch, float, Seasons]] = []
        for transform, (x, slopes) in _transforms(values, tied).items():
            size = float(spread(x[:, None])[0]) or 1.0
            search = SeasonSearch(x / size, clock.times, calendar, _resolution(x) / size)
            found = search.run(tied=tied)
            if options:  # a transform gets no credit for detail too fine for the data's own floor
                *_, own_size, own = options[0]
                own_floor = own.model.floor * own.model.unit * own_size
                slopes = np.minimum(slopes, found.model.unit * size / own_floor)
            evidence = found.log_evidence + np.log(slopes / size).sum()
            options.append(
                (evidence - _TRANSFORM_COST * bool(transform), transform, search, size, found)
            )
        _, transform, search, size, found = max(options, key=lambda option: option[0])
        resolution, periods = search.resolution, found.named(calendar)
        model = search.even_spread(found, rng)
        model = model if dependent else model.independent()
        tied, pattern = tied and not periods, found.pattern / model.unit
        return cls(name, values, transform, size, resolution, pattern, periods, model, tied)

    def in_units(self, y: Array) -> Array:
        """From the model's units to the data's."""
        x = (self.model.centre + self.model.unit * y) * self.size
        if self.transform == "square root":
            return np.maximum(x, 0) ** 2 - _OFFSET + 0.25
        return np.exp(x) if self.transform else x

    def adjusted(self, *, seasonal: bool = False) -> Array:
        """The values with lone spikes clipped, and without their seasons unless `seasonal`."""
        values = self.in_units(self.model.y + seasonal * self.pattern)
        return values - 0.25 * (self.transform == "square root")

    def trend(self, segments: list[Segment]) -> Array:
        """The fitted trend and the two ends of its band, as rows."""
        mean, variance = np.concatenate([each.states for each in segments], axis=1)[..., 0]
        reach = special.ndtri((1 + INTERVAL) / 2) * np.sqrt(variance)
        return self.in_units(np.array([mean, mean - reach, mean + reach]))

    def residuals(self, segments: list[Segment], rng: np.random.Generator) -> Array:
        """What the segments leave for the scan."""
        if self.tied:
            return self.values / self.size
        # Counts and rounded values are blurred, or their grid would slide with the fitted level.
        blur = self.resolution / self.model.unit * rng.uniform(-1, 1, len(self.values))
        y, parts = (self.model.y + blur)[:, None], []
        for each in segments:
            # Detail below the floor is drowned, as it is for the segments.
            scale = max(each.scale, self.model.floor)
            white = each.whiten(y[each.start : each.stop])[:, 0]
            z = rng.normal(white, np.sqrt(scale**2 - each.scale**2)) / scale
            parts.append(steadied(z, int(each.posterior.sum(axis=1).argmax())))
        return np.concatenate(parts)


def _transforms(values: Array, tied: bool) -> dict[str, tuple[Array, Array]]:
    """The scales worth trying, each with the transform's derivative."""
    options, low = {"": (values, np.ones(len(values)))}, values.min()
    if tied or low < 0 or values.max() < 1.5 * low:
        return options
    if low > 0:
        options["logarithm"] = np.log(values), 1 / values
    if (values % 1 == 0).all() and values.max() < 2**53:
        roots = np.sqrt(values + _OFFSET)
        options["square root"] = roots, 0.5 / roots
    return options


def _resolution(x: Array) -> float:
    """Half the step between the values near the median, if they are rounded enough to repeat."""
    distinct = np.unique(x)
    if not 1 < len(distinct) < len(x) / 2:
        return 0.0
    middle = np.searchsorted(distinct, np.median(x))
    return float(np.median(np.diff(distinct[max(middle - 2, 0) : middle + 3]))) / 2
