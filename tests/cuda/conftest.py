import pytest

from tests.support.runs import json_lines, write_lines


@pytest.fixture(scope="session")
def few(tmp_path_factory, families):
    """The manifests of `families`, cut to 4 utterances to train on and 2 to validate."""
    folder = tmp_path_factory.mktemp("few")
    for split, count in (("train", 4), ("val", 2)):
        for name in (f"{split}.jsonl", f"{split}_chat.jsonl"):
            write_lines(folder / name, json_lines(families / name)[:count])
    return folder
