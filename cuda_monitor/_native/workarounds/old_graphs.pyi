# This is used from Cython alone: see old_graphs.pxd.
