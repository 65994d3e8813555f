# Windows are used from Cython alone: see window.pxd.
