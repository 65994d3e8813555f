# The devices are described to Cython alone: see devices.pxd.
