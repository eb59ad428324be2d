"""Runs a sweep's trials at the same time, one for each GPU."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from queue import Empty, SimpleQueue
from threading import Event, Thread
from time import monotonic

from ..launch.launcher import SECONDS_TO_SAVE
from ..launch.topology import topology_of
from ..recipes import Recipe

Work = Callable[[Event], None]  # it saves and stops when the event is set


def places_for(recipe: Recipe) -> int:
    """How many trials like this one the host's GPUs hold. A lease makes each wait for GPUs that are free."""
    topology = topology_of(recipe)
    return 1 if topology.machines > 1 else max(1, len(topology.gpus) // (topology.processes or 1))


def on_own_gpu(recipe: Recipe) -> Recipe:
    """By default a run takes every free GPU. Trials that take one each exchange no gradients, and end sooner."""
    if topology_of(recipe).processes or places_for(recipe) == 1:
        return recipe
    return recipe.model_copy(update={"compute": recipe.compute.model_copy(update={"processes": 1})})


def side_by_side(works: Sequence[Work], places: int) -> None:
    """After a failure, a signal or Ctrl-C, the others get time to save."""
    stop = Event()
    if places == 1:
        for work in works:
            work(stop)
        return
    waiting, running = list(works), 0
    ended: SimpleQueue[BaseException | None] = SimpleQueue()

    def do(work: Work) -> None:
        try:
            work(stop)
        except BaseException as error:
            ended.put(error)
        else:
            ended.put(None)

    try:
        while waiting or running:
            while waiting and running < places:
                # A daemon, since one that waits for a GPU or a lock must not keep the process alive.
                Thread(target=copy_context().run, args=(do, waiting.pop(0)), daemon=True).start()
                running += 1
            error, running = ended.get(), running - 1
            if error:
                raise error
    finally:
        stop.set()
        deadline = monotonic() + SECONDS_TO_SAVE
        for _ in range(running):
            try:
                ended.get(timeout=max(0, deadline - monotonic()))
            except Empty:
                break
