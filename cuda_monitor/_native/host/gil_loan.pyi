# This is used from Cython alone: see gil_loan.pxd.
