from functools import cache

import pytest

from tests.support import tiny_kinds
from tests.support.processes import run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(kind)` is the folder of a tiny random model. The options are those of `tiny_kinds.write`."""
    return cache(lambda kind, **options: run(tiny_kinds.write, kind, tmp_path_factory.mktemp(kind), **options).value)
