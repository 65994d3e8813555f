# The gate is used from Cython alone: see gate.pxd.
