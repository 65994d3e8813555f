# The entries are used from Cython alone: see journal_entries.pxd.
