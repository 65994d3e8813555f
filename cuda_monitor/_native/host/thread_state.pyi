# This is used from Cython alone: see thread_state.pxd.
