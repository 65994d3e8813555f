# The guards are used from Cython alone: see guards.pxd.
