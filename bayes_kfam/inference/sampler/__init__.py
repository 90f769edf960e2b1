"""The default sampler: exact MCMC on the hyperparameters and the latent functions together.

The symbols below serve every module of this folder.

    η   the free hyperparameters, unconstrained (mostly logs); `point` in the code
    w   the weights, which are N(0, I) a priori
    u   the latents' values at the pivots: u = L(η) w, where L Lᵀ = K is their prior covariance
    θ   the latents at the sites: θ = mean + A u, for a matrix A that does not depend on η
    z   u, whitened by an approximation to its posterior

A Gaussian approximation to the likelihood, with curvature G, gives u a Gaussian posterior for each
η, with mean m(η) and precision K⁻¹ + G = R Rᵀ. The sampler works in η and z, where

    u = m(η) + R(η)⁻ᵀ z.

There the true posterior is nearly the evidence in η times N(0, I) in z, which is easy to explore.
This is a partially non-centred parametrisation, after Christensen, Roberts and Sköld (2006), and
the documentation calls it the transport sampler. Every move is accepted against the true density,
so a poor approximation costs speed and never accuracy.

To `whiten` is to map to standard normal coordinates, and to `colour` is the inverse. To `pull` is
to carry a gradient back through a map, by the transpose of its Jacobian.

Read the files in this order:

1. The model. `space.py` says what the sampler needs of one, and `roots.py` computes L.
   `problem_space.py` is the space of our own models. `model_space.py` is that of a PyMC model,
   whose modes `model_modes.py` finds.
2. The approximation. `whitening.py` maps z to u for each block of `blocks.py`. G comes from
   `expansions.py`, which `separation.py` scales for classes, or else from `noise.py`, where it
   follows a noise latent and is formed by `pivot_design.py`. A model with sparse parts takes G from
   `sparse.py`. Two shortcuts save most of the factorisations of a wide basis: `leading.py` keeps G
   to the first pivots, as many as `restriction.py` chooses, and `marginal.py` integrates θ out of
   normal errors. `collapsed.py` does so for Student's, given the variables of `mixing.py`.
3. The moves. `hamiltonian.py` moves z. `moves.py` moves η with no gradient, mostly by proposals
   from `mixture.py` that `surrogate.py` guides, and `interweaving.py` moves it where the
   approximation fails. `joint.py` moves both together, with `gradient.py`, `metric.py` and
   `skew.py`. `scale_mixture.py` draws the mixing variables of Student's errors, and exchanges the
   outliers that `rival_rows.py` finds.
4. The chain. `choice.py` picks a model's moves, `schedule.py` orders them, and `chain.py` makes
   them and keeps the draws as in `record.py`. `warm_up.py` refits what the moves use, and
   `new_modes.py` takes in a mode of η that only the chains, or `heavy_tails.py`, have found.

`inference/chains.py` runs the chains until they pass their checks.
"""
