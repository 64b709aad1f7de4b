"""Time several cases by letting them take turns in shuffled order, so that drift in the machine's speed evens out."""

import random
from contextlib import ExitStack

import ds_train
from benchmarks.common import Ranks, context, now


class Turns(ds_train.Hook):
    """Holds a rank after each epoch until its next turn. Our save comes later, so it is timed with the next epoch."""

    every_rank = True

    def __init__(self, pipes):
        self._pipes, self._began = pipes, None

    def hand_over(self):
        """Report this turn's time and wait. Return whether another turn follows."""
        pipe = self._pipes[ds_train.distributed.rank()]
        pipe.send(now() - self._began if self._began else None)
        answer = pipe.recv()
        self._began = now()
        return answer == "go"

    def after_epoch(self, run, report):
        self.hand_over()


def take_turns(chosen, recipe, overrides, ranks, options):
    """Run the cases in turns, and return the seconds of each case's turns. The first warms up, and is left out."""
    with ExitStack() as stack:
        running = {}
        for name, (function, *extra) in chosen.items():
            mine, theirs = zip(*(context.Pipe() for _ in range(ranks)), strict=True)
            group = Ranks(ranks, options.threads, function, Turns(theirs), recipe, overrides, *extra)
            running[name] = (stack.enter_context(group), mine)
        for started in running.values():
            _end_of_turn(*started)
        seconds = {name: [] for name in chosen}
        for number in range(options.rounds):
            # A case can be slowed by what the one before it left to the kernel, such as writes and freed pages.
            for name, (group, pipes) in random.Random(number).sample(list(running.items()), len(running)):
                for pipe in pipes:
                    pipe.send("go")
                seconds[name].append(_end_of_turn(group, pipes))
        for group, pipes in running.values():
            for pipe in pipes:
                pipe.send("finish")
            group.result()
        return seconds


def _end_of_turn(group, pipes):
    group.wait_until(lambda: all(pipe.poll() for pipe in pipes))
    return max(pipe.recv() or 0.0 for pipe in pipes)
