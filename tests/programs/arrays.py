"""Pins the arrays of NumPy, or with the argument `torch` the tensors of PyTorch."""

import ctypes
import importlib
import sys
import time

LENGTH = 40 << 20


def main(check: ctypes.CDLL, name: str) -> None:
    library = importlib.import_module(name)

    def use_new() -> None:
        array = library.zeros(LENGTH, dtype=library.uint8)
        address = array.data_ptr() if name == "torch" else array.ctypes.data
        check.use(ctypes.c_void_p(address), ctypes.c_size_t(LENGTH))

    # A thread surveys so much code.
    deadline = time.monotonic() + 60
    while not check.has_hit() and time.monotonic() < deadline:
        use_new()
    for _ in range(12):
        use_new()
    check.finish()


main(ctypes.CDLL("libcheck.so"), sys.argv[1] if sys.argv[1:] else "numpy")
