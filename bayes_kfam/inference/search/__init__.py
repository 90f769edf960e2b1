"""The choice of hyperparameters. Begin with `choice.py`.

optimiser.py                          maximises a criterion from several starts
evidence.py, evidence_gradient.py     the usual criterion, Laplace's evidence
sparse_gradient.py                    the same through a sparse prior
explore.py                            searches the evidence, and adds to a default model
starts.py                             where it starts
residuals.py, misfit.py               what a fit has left unexplained, and what that suggests
validation.py                         the two criteria on held-out rows
"""
