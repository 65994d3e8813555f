# This is used from Cython alone: see import_table.pxd.
