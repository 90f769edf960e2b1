"""`bk.sample` beside nutpie on `pm.gp.Latent` and HSGP, for a Weibull model of 500 × 3 rows.

    python -m tests.benchmarks.own_model [CONTENDER ...] [--peer-draws N]

Set one BLAS thread. CPU time includes compiling and the warm-up. `ordered` is no contender: it
scores a joint kernel on eight ordered classes.
"""

import argparse
import time

import arviz as az
import numpy as np
import pymc as pm

import bayes_kfam as bk

CONTENDERS = ["ours", "hsgp", "latent"]


def run(contender, peer_draws):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 3))
    y = rng.weibull(2, 500) * np.exp(np.sin(X[:, 0]) + 0.3 * X[:, 1] * X[:, 2])
    started = time.process_time()
    with pm.Model():
        ell, sigma = pm.LogNormal("ell", 0.5, 0.5), pm.HalfNormal("sigma")
        kernel = sigma**2 * pm.gp.cov.ExpQuad(3, ell)
        gp = {
            "ours": bk.gp.Latent(bk.kernels.RBF(ell), sigma=sigma),
            "hsgp": pm.gp.HSGP(m=[10, 10, 10], c=2.0, cov_func=kernel),
            "latent": pm.gp.Latent(cov_func=kernel),
        }[contender]
        pm.Weibull("y", 2, pm.math.exp(gp.prior("f", X)), observed=y)
        if contender == "ours":
            idata = bk.sample(random_seed=0)
        else:
            idata = pm.sample(
                peer_draws, tune=min(peer_draws, 400), chains=2, cores=1, random_seed=0, quiet=True
            )
    seconds = time.process_time() - started
    table = az.summary(idata, var_names=["ell", "sigma", "f"], round_to="none")
    ess, stats = table["ess_bulk"].min(), idata["sample_stats"]
    print(
        f"{contender}: {seconds:.0f} s, ESS {ess:.0f}, {ess / seconds:.3g} a second, R-hat "
        f"{table['r_hat'].max():.3f}, {int(stats['diverging'].sum())} divergences, "
        f"{float(stats['n_steps'].mean()):.0f} steps a draw\n{table.iloc[:3, :2].round(3)}",
        flush=True,
    )


def ordered(data_sets=5):
    """The held-out log loss from 120 training rows, with and without a similarity."""
    rng, losses = np.random.default_rng(1), []
    for _ in range(data_sets):
        x = rng.uniform(-2, 2, 1120)
        y = np.digitize(np.sin(1.5 * x) + rng.normal(0, 0.4, 1120), np.linspace(-1, 1, 7))
        fits = (
            bk.KernelModel("categorical", kernel=kernel).fit(x[:120], y[:120], random_seed=0)
            for kernel in (bk.kernels.Joint(y=bk.kernels.RBF(2.0)), None)
        )
        losses.append([-float(fit.log_density(x[120:], y[120:]).mean()) for fit in fits])
        print(f"  joint {losses[-1][0]:.3f}, plain {losses[-1][1]:.3f}", flush=True)
    joint, plain = np.transpose(losses)
    print(f"ordered: {joint.mean():.3f} against {plain.mean():.3f}, lower in {sum(joint < plain)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", help=f"any of {', '.join(CONTENDERS)}, ordered")
    parser.add_argument("--peer-draws", type=int, default=1000)
    arguments = parser.parse_args()
    for name in arguments.contenders or [*CONTENDERS, "ordered"]:
        if name == "ordered":
            ordered()
        else:
            run(name, arguments.peer_draws)
