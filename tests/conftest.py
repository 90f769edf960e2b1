import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("TQDM_DISABLE", "1")
# Numba does the compiling. With a C compiler in reach, PyTensor also builds C for constants.
os.environ.setdefault("PYTENSOR_FLAGS", "cxx=")
