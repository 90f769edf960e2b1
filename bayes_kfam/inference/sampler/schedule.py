"""The order of a chain's moves. `choice.py` picks them, and the warm-up sets their pace."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule[Move]:
    """One iteration of the `main` moves and then any of the `quick` ones, over and over.

    Attributes
    ----------
    main, quick
        The moves of those two kinds of iteration.
    jumps, iterations_with_jumps
        The quick iteration ends in the jumps, and is repeated this often. At zero it has none.
    reserve, uses_reserve
        Costly moves, and whether the chains have proved to need those after the main ones.
    """

    main: Sequence[Move]
    quick: Sequence[Move] = ()
    jumps: Sequence[Move] = ()
    reserve: Sequence[Move] = ()
    iterations_with_jumps: int = 1
    uses_reserve: bool = False

    def cycle(self) -> list[Sequence[Move]]:
        """The moves of each iteration in turn. Each iteration ends in a draw."""
        cycle = [[*self.main, *self.reserve] if self.uses_reserve else self.main]
        if self.quick:
            cycle += [[*self.quick, *self.jumps]] * self.iterations_with_jumps or [self.quick]
        return cycle
