import pytest

from tests.support.processes import command_line, run
from tests.support.runs import recipe


def with_deepspeed_version(suffix, *arguments):
    import deepspeed

    from ds_train.engine import runtime

    deepspeed.__version__ = runtime.TESTED_DEEPSPEED_VERSIONS[-1] + suffix
    command_line(*arguments)


@pytest.mark.parametrize(("suffix", "warnings"), [("", 0), ("+1a2b3c4", 0), ("9", 1)])
def test_an_untested_deepspeed_gets_one_warning(tmp_path, corpus, suffix, warnings):
    arguments = recipe(corpus, tmp_path, "++train_conf.max_epoch=0")
    output = run(with_deepspeed_version, suffix, *arguments, ranks=2).ok().output
    assert output.count("is not tested with ds-train") == warnings
