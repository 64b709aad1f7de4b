from pathlib import Path

from ds_train.config.parsing import parse_settings


def test_no_set_in_a_list_replaces_another():
    settings = parse_settings(
        {"valid_data_set_list": ["a/dev.jsonl", "b/dev.jsonl"], "train_data_set_list": ["x", "x"]}
    )
    assert list(settings.valid_data_set_list.values()) == [Path("a/dev.jsonl"), Path("b/dev.jsonl")]
    assert settings.train_data_set_list == {Path("x"): 2}
