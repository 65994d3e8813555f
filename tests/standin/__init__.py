"""A stand-in libcupti and driver, for testing the package's own logic without a GPU.

They cannot be unloaded, so they are only ever loaded in child processes: see `isolation`.
"""

V2 = 130501
CUPTI_13_4 = 130401
V2_WITH_STALE_NAMES = 130301
CUPTI_13_2 = 130202
CLASSIC = 130001
CUPTI_13_0_0 = 130000
CUPTI_12 = 26
