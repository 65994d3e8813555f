# This is used from Cython alone: see replay_markers.pxd.
