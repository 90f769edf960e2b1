"""The columns that are tested, less those that only tell the time, and their scaling."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array, is_constant, spread
from bayes_kfam.checks import Check
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.tables import Table
from bayes_kfam.storage.registry import stored


def data_check(name: str, passed: bool, detail: str) -> Check:
    return Check(name, passed, detail, convergence=False)


@stored("signals")
@dataclass(frozen=True, eq=False)
class Signals:
    """The user's columns, of which those at `used` are tested."""

    columns: Columns
    used: Array

    @classmethod
    def learn(cls, table: Table, *, keep_constant: bool = False) -> tuple["Signals", list[Check]]:
        """Leave out columns that tell the time or never vary, unless nothing else is left."""
        names = np.array(table.names, dtype=object)
        clocks = np.array(table.kinds) != "number"
        if clocks.all():
            raise ValueError(f"There is nothing to test: {quoted(names)} holds only times.")
        counters = np.array([_counts_time(column) for column in table.values.T])
        if not (clocks | counters).all():
            clocks |= counters
        constant = is_constant(table.values) & ~clocks
        checks = []
        if clocks.any():
            detail = f"{_listed(names[clocks])} only tells the time and was left out"
            checks.append(data_check("time column", False, f"{detail}; make it the index"))
        if constant.any():
            detail = f"{_listed(names[constant])} never varies"
            checks.append(data_check("constant column", False, detail))
        unused = clocks if keep_constant or (clocks | constant).all() else clocks | constant
        centre, scale = robust_scaling(table.values)
        columns = Columns(table.names, table.named, table.kinds, centre, scale, constant)
        return cls(columns, np.flatnonzero(~unused)), checks

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.columns.names[position] for position in self.used)

    def select(self, table: Table, name: str) -> Array:
        """The tested columns, in the data's units. The others may be absent."""
        if table.named and set(table.names) == set(self.names) and set(table.kinds) == {"number"}:
            return table.values[:, [table.names.index(label) for label in self.names]]
        return self.columns.match(table, name)[:, self.used]

    def scale(self, values: Array) -> Array:
        """Selected values in model units, capped where squares would overflow."""
        centre, scale = self.columns.centre[self.used], self.columns.scale[self.used]
        return np.clip((values - centre) / scale, -1e100, 1e100)


def _listed(names: Array) -> str:
    return ", ".join(f"'{name}'" for name in names)


def _counts_time(column: Array) -> bool:
    """Whether it goes one way in equal steps, but for scattered gaps. A counter's rate varies."""
    steps = np.diff(column)
    usual = np.median(steps)
    same = np.abs(steps - usual) <= 1e-3 * abs(usual)
    steady = same.mean() > 0.5 and ndimage.median_filter(same, 9, mode="mirror").mean() > 0.95
    return bool(steady and (np.sign(steps) * usual > 0).all())


def robust_scaling(values: Array) -> tuple[Array, Array]:
    """Medians, and standard deviations that a spike cannot inflate; infinite where constant."""
    centre = np.median(values, axis=0)
    scale = np.full(len(centre), np.inf)
    for j in np.flatnonzero(~is_constant(values)):
        deviations = values[:, j] - centre[j]
        limit = 2 * np.quantile(np.abs(deviations[deviations != 0]), 0.9, method="lower")
        scale[j] = spread(np.clip(deviations, -limit, limit)[:, None])[0]
    return centre, scale


def soft_clip(x: Array) -> Array:
    """Compress scaled values beyond ±4. The map is one-to-one, so density ratios are unchanged."""
    inside = np.clip(x, -4, 4)
    return inside + np.sign(x) * np.log1p(np.abs(x - inside))


def standardise(values: Array) -> Array:
    """What a kernel should see."""
    centre, scale = robust_scaling(values)
    return soft_clip((values - centre) / scale)
