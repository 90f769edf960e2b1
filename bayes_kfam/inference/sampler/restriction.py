"""Restrict a fitted approximation to its leading pivots, as in `leading.py`, where that pays.

The information that this leaves out adds to the approximation's error, which is measured as the
squared gradient in z of the log density's departure from a standard normal. So it is allowed a
small amount, and a small share of the error that is there already.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from bayes_kfam._util.arrays import spread_indices
from bayes_kfam.inference.sampler.leading import LeadingBlock
from bayes_kfam.inference.sampler.noise import PseudoObservations
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.roots import KernelRoot
from bayes_kfam.inference.sampler.space import Draw
from bayes_kfam.inference.sampler.sparse import SiteExpansion
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Whitening

#: The rank from which a smaller factorisation saves more time than its bookkeeping takes.
_LEAST_RANK = 120
#: That amount and that share. More makes each move in η cheaper, and less often accepted.
_AMOUNT, _SHARE = 0.35, 0.07
#: The draws that are looked at. Each costs a factorisation.
_DRAWS = 16


def restricted(whole: GaussianApproximation, draws: Sequence[Draw]) -> GaussianApproximation:
    """The approximation with as few leading pivots as these draws allow, or else as it is."""
    space, main = whole.space, whole.main
    if isinstance(main, SiteExpansion) or not _may_restrict(whole):
        return whole
    some = [draws[i] for i in spread_indices(len(draws), _DRAWS)]
    covariance, gram, errors = np.zeros(()), np.zeros(()), []
    for draw in some:
        whitening = Whitening(whole, prior := space.prior(draw.point), u=draw.u)
        covariance = covariance + cast(KernelRoot, prior.roots[0]).covariance() / len(some)
        gram = gram + main.block.total_curvature(whitening.main.quadratic.gram) / len(some)
        errors.append(np.sum(whitening.located(draw.u).force() ** 2))
    allowed = _AMOUNT + _SHARE * float(np.median(errors))
    if not (block := LeadingBlock.leaving_out(allowed, space, covariance, gram)):
        return whole
    if isinstance(main, PseudoObservations):  # which, unlike an expansion, have no centre
        return replace(whole, main=main.restricted(block, np.mean([d.u for d in draws], axis=0)))
    return replace(whole, main=main.restricted(block))


def _may_restrict(whole: GaussianApproximation) -> bool:
    """Whether the main block is one wide, dense term whose kernel changes with η.

    An exact approximation is left so, since z then needs no moves.
    """
    space = whole.space
    if not isinstance(space, ProblemSpace) or space.problem.is_sparse or whole.is_exact:
        return False
    term, terms = space.problem.terms[0], dict(whole.main.block.functions)
    is_wide = term.reference is not None and term.rank >= _LEAST_RANK
    return is_wide and list(terms) == [0] and bool(space.precision.all())
