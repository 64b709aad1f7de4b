from tests.support.processes import cli
from tests.support.runs import json_lines, recipe, write_lines


def test_training_is_refused_when_the_tokenizer_loses_most_of_the_text(tmp_path, corpus):
    lines = [line | {"target": "1xyz"} for line in json_lines(corpus / "train.jsonl")]
    arguments = recipe(corpus, tmp_path / "out", train=write_lines(tmp_path / "other_language.jsonl", lines))
    cli(*arguments).refused("75.0% of the target characters are lost", "'x' (40)")
    assert not (tmp_path / "out").exists()
