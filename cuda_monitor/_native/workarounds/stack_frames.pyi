# This is used from Cython alone: see stack_frames.pxd.
