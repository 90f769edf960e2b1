"""An exact sampler for the weights and the hyperparameters η together.

A Gaussian stand-in for the likelihood gives, for each η, a Gaussian posterior for the latents'
values at the pivots: u = m(η) + R(η)⁻ᵀ z. Written in (η, z), the true posterior is nearly the
evidence in η times N(0, I) in z, which is easy to explore. Every move is accepted against the true
density, so a poor stand-in costs speed and never accuracy.
"""
