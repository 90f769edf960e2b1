"""A model bound to its data, in the form that every solver takes. Begin with `problem.py`.

These words and symbols serve all of `core/` and `inference/`.

    sites    the inputs at which the likelihood needs θ: the rows, and any quadrature nodes
    latent   one or more functions with a shared prior, such as the mean, or one for each class
    width    the number of functions in a latent
    term     a latent with its kernel, σ, intercept and pivots
    pivots   the rows Z that span a term's low-rank basis; their number is its rank
    knots    the distinct places or groups at which a term's sparse parts have a value
    level    a constant scale in a latent's prior mean, such as the noise's sd
    values   the free hyperparameters, as one flat vector
    point    η: the same on the unconstrained scale, which is mostly their logs
    weights  w ~ N(0, I): all terms' coefficients, as one flat vector
    design   D, of shape (sites, rank + intercept), such that θ = prior mean + D wᵀ
    theta    a list with each term's θ at the sites, of shape (sites, width)

With k(Z, Z) = L Lᵀ, row x of D is σ φ(x), where φ(x) = L⁻¹ k(Z, x), and then the intercept's prior
sd. This is the Nyström approximation (Williams and Seeger 2001), and is exact at full rank.
"""
