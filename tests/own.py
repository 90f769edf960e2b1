"""A family and a kernel written as a user would write them, outside the package."""

import numpy as np

import bayes_kfam as bk


class WaitingTime(bk.families.ExponentialFamily):
    """The exponential distribution with rate −θ, which has a restricted domain."""

    def statistic(self, y):
        return y[:, None]

    def log_partition(self, theta, xp):
        return -xp.log(-theta[..., 0])

    def moments(self, theta):
        return -1 / theta, (1 / theta**2)[..., None]

    def log_base(self, y):
        return np.where(y >= 0, 0.0, -np.inf)

    def centre(self, y):
        return [-1 / y.mean()]

    def sample(self, theta, rng):
        return rng.exponential(-1 / theta[..., 0])


class Cauchy(bk.kernels.Kernel):
    def __init__(self, lengthscale=None):
        self.lengthscale = lengthscale

    def matrix(self, x, z, xp):
        return 1 / (1 + ((x[:, None] - z[None]) ** 2).sum(axis=-1) / self.lengthscale**2)
