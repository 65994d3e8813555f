# The callback is used from Cython alone: see calls.pxd.
