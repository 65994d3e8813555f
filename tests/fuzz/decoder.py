"""Coverage-guided fuzzing of the decoder against the plain reference. Start it with `run`."""

import sys

import atheris

from tests.native.cases import Case


def check(data):
    Case(atheris.FuzzedDataProvider(data).ConsumeIntInRange).check()


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
