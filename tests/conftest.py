import os

import matplotlib

matplotlib.use("Agg")
# Numba does the compiling. With a C compiler in reach, PyTensor also builds C for constants.
os.environ.setdefault("PYTENSOR_FLAGS", "cxx=")
os.environ.setdefault("TQDM_DISABLE", "1")
