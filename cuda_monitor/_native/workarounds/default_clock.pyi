# The pool is used from Cython alone: see pool.pxd.
