# This is used from Cython alone: see held.pxd.
