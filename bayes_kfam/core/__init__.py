"""A model on its data: the terms, the objective and the PyMC form."""
