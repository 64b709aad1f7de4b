import gc
import os

from tests.support import toy
from tests.support.processes import run


class Garbage:
    """Stands for a device tensor or an event in a cycle. A forked process that frees one of those is aborted."""

    def __init__(self, path):
        self.path = path
        self.cycle = self

    def __del__(self):
        self.path.write_text(str(os.getpid()))


class CollectsInWorkers(list):
    def __getitem__(self, index):
        if os.getpid() != self.rank_pid:
            gc.collect()
        return super().__getitem__(index)


def train_beside_garbage(folder):
    data = CollectsInWorkers(toy.batches(4))
    data.rank_pid = os.getpid()
    gc.disable()  # so that the garbage is still there at the fork
    Garbage(folder / "freed_by")
    toy.train(folder / "out", data, num_workers=1)
    assert not gc.isenabled()
    assert not (folder / "freed_by").exists()


def test_a_worker_does_not_free_the_garbage_that_it_inherits(tmp_path):
    run(train_beside_garbage, tmp_path).ok()
