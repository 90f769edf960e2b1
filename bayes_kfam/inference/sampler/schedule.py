"""The order of a chain's moves. `choice.py` picks them, and the warm-up sets only their pace."""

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
        Costly moves, and whether the chains have proved so slow that those follow the main ones.
    cheap, uses_cheap
        The moves of a very cheap iteration, and whether one follows each of the others.
    """

    main: Sequence[Move]
    quick: Sequence[Move] = ()
    jumps: Sequence[Move] = ()
    reserve: Sequence[Move] = ()
    cheap: Sequence[Move] = ()
    iterations_with_jumps: int = 1
    uses_reserve: bool = False
    uses_cheap: bool = False

    def cycle(self) -> list[Sequence[Move]]:
        """The moves of each iteration in turn. Each iteration ends in a draw."""
        cycle = [[*self.main, *self.reserve] if self.uses_reserve else self.main]
        if self.quick:
            cycle += [[*self.quick, *self.jumps]] * self.iterations_with_jumps or [self.quick]
        if self.cheap and self.uses_cheap:
            return [moves for each in cycle for moves in (each, self.cheap)]
        return cycle
