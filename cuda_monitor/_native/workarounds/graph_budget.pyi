# The ration is used from Cython alone: see ration.pxd.
