import ctypes
import os

import numpy as np

lib = ctypes.CDLL(os.path.join(os.path.dirname(os.path.abspath(__file__)), "openmp.so"))


def softplus(x):
    a = np.ascontiguousarray(x, np.float64)
    y = np.empty_like(a)
    lib.softplus(
        ctypes.c_void_p(a.ctypes.data), ctypes.c_void_p(y.ctypes.data), ctypes.c_long(a.size)
    )
    return y.reshape(np.shape(x)).astype(x.dtype)
