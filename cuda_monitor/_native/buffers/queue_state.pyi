# Lanes are used from Cython alone: see lane.pxd.
