from enum import IntEnum

class TableRole(IntEnum):
    LEFT_OUT = 0
    KEPT = 1
    SIGN_OF_USE = 2
