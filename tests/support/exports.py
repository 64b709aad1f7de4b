"""What the tests of exports share."""

import json

from tests.support.runs import json_lines, write_lines

# An untrained model gives a different token at nearly every place, which leaves no fault of an export hidden.
BARELY = ("++train_conf.max_steps=1", "++train_conf.avg_nbest_model=1", "++frontend_conf.dither=0")


def sources_of(corpus):
    return [line["source"] for line in json_lines(corpus / "val.jsonl")]


def write_normalization(path, width):
    shift, scale = (" ".join(str(start + index / 1000) for index in range(width)) for start in (-12, 0.2))
    path.write_text(
        f"<AddShift> {width}\n<LearnRateCoef> 0 [ {shift} ]\n<Rescale> {width}\n<LearnRateCoef> 0 [ {scale} ]"
    )
    return path


def labelled_with(path, sources, texts):
    """Write a corpus on which the model that gave these texts makes no error, without having had to learn."""
    return write_lines(path, [{"source": source, "target": text} for source, text in zip(sources, texts, strict=True)])


def last_json(printed):
    return json.loads(printed.splitlines()[-1])


def assert_holds_no_path(export, *folders):
    for path in export.iterdir():
        assert not any(str(folder).encode() in path.read_bytes() for folder in (*folders, "site-packages")), path
