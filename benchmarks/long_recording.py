"""Measure how the time and the memory of `ds-train prepare` grow from a recording of one hour to one of ten.

    python -m benchmarks.long_recording

A stand-in takes the place of the model, and gets one word in five wrong. It needs 0.6 GB of temporary disk space.
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.support import tone_speech

SENTENCES_IN_AN_HOUR = 1020


def write_recording(folder, hours):
    spoken = tone_speech.sentences(SENTENCES_IN_AN_HOUR * hours)
    tone_speech.speak(folder / "talk.wav", spoken)
    (folder / "talk.txt").write_text("\n".join(" ".join(sentence) + "." for sentence in spoken))


def measure(folder):
    """Return the seconds, the peak memory in MB before and after, and the share of the text that is kept."""
    from ds_train.speech.corpus.index import ManifestIndex
    from ds_train.speech.preparing import outputs
    from ds_train.speech.preparing.listening import Listener
    from ds_train.speech.preparing.pipeline import prepare
    from ds_train.speech.preparing.review import review_page

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    began = time.perf_counter()
    listener = Listener(tone_speech.StandIn(error_rate=0.2), "stand-in", 20, outputs.open_folder(folder))
    prepared = prepare(ManifestIndex(folder), listener)
    texts = {outputs.CLEAN: outputs.as_manifest(prepared.lines), outputs.REVIEW: review_page(prepared, "talk", "")}
    outputs.write(folder, texts, listener.journal)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - began, before, peak, prepared.share_aligned


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    for hours in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            in_a_new_process(write_recording, Path(name), hours)
            seconds, before, peak, kept = in_a_new_process(measure, Path(name))
            text = (Path(name) / "talk.txt").stat().st_size / 2**20
        memory = f"peak {peak:.0f} MB ({before:.0f} MB at the start)"
        print(f"{hours:2} h: {seconds:.1f} s, {memory}, {text:.2f} MB of text, {kept:.1%} kept")


if __name__ == "__main__":
    main()
