"""The usual two-sample tests, to set beside the change test."""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.spatial.distance import pdist, squareform


def _pooled(before, after):
    frame = pd.concat([pd.DataFrame(before), pd.DataFrame(after)], ignore_index=True)
    return frame, np.arange(len(frame)) >= len(before)


def mmd_p_value(before, after, rng, permutations=999):
    """An RBF kernel at the median distance, on scaled numbers and indicators of levels and gaps."""
    frame, later = _pooled(before, after)
    numbers = frame.select_dtypes("number")
    parts = [((numbers - numbers.mean()) / numbers.std()).fillna(0), numbers.isna()]
    parts += [pd.get_dummies(frame[name], dummy_na=True) for name in frame.drop(columns=numbers)]
    distances = pdist(np.hstack(parts).astype(float))
    gram = np.exp(-0.5 * squareform(distances / np.median(distances[distances > 0])) ** 2)
    labels = np.vstack([later, rng.permuted(np.tile(later, (permutations, 1)), axis=1)])
    labels = labels - later.mean()
    squares = np.sum(labels @ gram * labels, axis=1)
    return np.mean(squares >= squares[0])


def column_p_values(before, after):
    """Kolmogorov–Smirnov for numbers and χ² for the others, with Bonferroni's correction."""
    frame, later = _pooled(before, after)

    def p_value(column):
        if pd.api.types.is_any_real_numeric_dtype(column):
            return stats.ks_2samp(column[~later].dropna(), column[later].dropna()).pvalue
        return stats.chi2_contingency(pd.crosstab(pd.factorize(column)[0], later)).pvalue

    return np.minimum(frame.apply(p_value) * frame.shape[1], 1)
