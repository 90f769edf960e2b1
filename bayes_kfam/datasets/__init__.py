"""Example data that comes with the package."""

from importlib.resources import files

import pandas as pd

__all__ = ["load_nile"]


def load_nile() -> pd.Series:
    """The yearly flow of the Nile at Aswan from 1871 to 1970, in 10⁸ m³. It drops in 1899.

    The data is in the public domain. This copy is from statsmodels, which cites G. W. Cobb (1978),
    "The problem of the Nile: conditional solution to a changepoint problem", Biometrika 65,
    243–251.

    Returns
    -------
    pandas.Series
        Named "volume" and indexed by "year".

    Examples
    --------
    >>> load_nile().loc[1898:1899].tolist()
    [1100.0, 774.0]
    """
    with files(__name__).joinpath("nile.csv").open("rb") as file:
        return pd.read_csv(file, index_col="year")["volume"].astype(float)
