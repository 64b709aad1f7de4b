"""Lists the utterances that a run leaves out, and stops it when too many are unreadable."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ds_train import distributed
from ds_train.data.corpus import Corpus, LeftOut
from ds_train.errors import UserError
from ds_train.log import FILE_ONLY, log
from ds_train.text import json_line

FILE_NAME = "bad_data.jsonl"
_TOLERATED = 9  # a share of a small set says little
_ON_SCREEN = 5


def too_many(bad: int, total: int, max_fraction: float) -> bool:
    return bad >= total or (bad > _TOLERATED and bad > max_fraction * total)


def refusal(name: str, count: str, examples: Iterable[LeftOut], max_fraction: float) -> UserError:
    lines = [f"\n  {item.place}: {item.reason}" for item, _ in zip(examples, range(3), strict=False)]
    return UserError(
        f"{name}: {count} utterances cannot be read, more than dataset_conf.max_bad_fraction={max_fraction:g} allows."
        + "".join(lines)
    )


class BadData:
    """Every rank keeps the same count. Rank 0 writes the file, with each utterance once."""

    def __init__(self, output_dir: Path, max_fraction: float) -> None:
        self._path = output_dir / FILE_NAME
        self._max_fraction = max_fraction
        self._unreadable: dict[Corpus, dict[int, LeftOut]] = {}
        self._listed: set[int] | None = None

    def report(self, corpus: Corpus, unreadable: Iterable[tuple[int, str]]) -> None:
        """Every rank passes the utterances and reasons of all ranks."""
        known = self._unreadable.setdefault(corpus, {})
        found = dict(unreadable)
        news = {item: LeftOut(corpus.place(item), reason) for item, reason in found.items() if item not in known}
        for count, item in enumerate(news.values(), start=len(known)):
            more = f" Others are listed only in {self._path}." if count == _ON_SCREEN - 1 else ""
            log.warning(f"skipped {item.place}: {item.reason}{more}", extra=FILE_ONLY if count >= _ON_SCREEN else {})
        known.update(news)
        self.write(news.values())
        if too_many(len(known), corpus.size, self._max_fraction):
            raise refusal(
                corpus.name, f"at least {len(known):,} of {corpus.size:,}", known.values(), self._max_fraction
            )

    def write(self, items: Iterable[LeftOut]) -> None:
        if not distributed.is_master():
            return
        if self._listed is None:
            self._listed = {hash(line) for line in self._lines()}
        lines = (json_line(asdict(item.place) | {"reason": item.reason}) for item in items)
        news = [line + "\n" for line in lines if hash(line) not in self._listed]
        self._listed.update(hash(line[:-1]) for line in news)
        if news:
            with self._path.open("a", encoding="utf-8") as file:
                file.writelines(news)

    def _lines(self) -> list[str]:
        with suppress(FileNotFoundError):
            return self._path.read_text(encoding="utf-8", errors="replace").split("\n")
        return []
