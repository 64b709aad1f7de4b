import pytest


def matrix(*values):
    """One case of a parametrised test, left to `make test-matrix`."""
    return pytest.param(*values, marks=pytest.mark.matrix)
