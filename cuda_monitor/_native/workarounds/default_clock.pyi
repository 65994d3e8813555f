# This is used from Cython alone: see default_clock.pxd.
