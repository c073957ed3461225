"""CUDA kernels in Numba. Only the compiler imports these modules, and only when its cache misses.

`intrinsics`, `packs` and `atomics` are what kernels are written with. `arithmetic` gives their numbers the
Python operators, and `binding` makes all these known to Numba. No other module touches LLVM or PTX.
"""
