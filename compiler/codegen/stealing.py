"""Work stealing: how threads get through a stage, in two functions.

    tvmnet_begin(memory, thread, ...)   works out a stage's team, tasks and scratch memory
    tvmnet_next(memory, thread)         finds this thread a task, or waits until all are done

Each thread owns a share of the stage, in a few tasks. It takes those, and then any that their owner
has not begun. A stage ends when its tasks have, whether or not every thread came. What a task
computes depends only on its owner and its number, so who ran it changes no bit.

An owner's tasks are numbered by tickets, which count on through all stages and calls. So a thread
that has fallen behind can take none by mistake.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tvm import tirx

from compiler.codegen.calls import Task, rounds_of
from compiler.codegen.headers import Headers, Patience, leave_shared_core
from compiler.codegen.stages import Stage
from compiler.plan.program import THREAD_HEADER_BYTES, Program
from compiler.tir import atomic
from compiler.tir.builder import (
    Condition,
    Expr,
    Function,
    Index,
    both,
    branch,
    call,
    choose,
    divide,
    equal,
    let,
    loop,
    minimum,
    round_up,
    when,
    while_loop,
)
from compiler.tir.memory import Variable
from compiler.tir.vector import Vec

_NONE = -1  # as an owner: the thread has no task


def take_tasks(headers: Headers, memory: Expr, thread: Index, stage: Stage) -> Iterator[Task]:
    """Loop over the tasks that this thread comes to run."""
    scratch = round_up(max(stage.scratch, 1), THREAD_HEADER_BYTES)
    sizes = scratch // THREAD_HEADER_BYTES, stage.tasks, stage.most_tasks
    call("tvmnet_begin", memory, thread, stage.calls[0].time, *sizes)
    team, tasks, stride = (headers[thread, name] for name in ("team", "tasks", "stride"))
    for round in loop(rounds_of(stage, memory, team), "round"):
        owner = Variable(Vec.index(0), "owner")
        for _ in while_loop(owner.current.expr > _NONE):
            call("tvmnet_next", memory, thread)
            owner.set(Vec.index(headers[thread, "owner"]))
            for _ in when(owner.current.expr > _NONE):
                own, kept = (headers.scratch(one, stride) for one in (thread, owner.current.expr))
                numbers = owner.current.expr, team, headers[thread, "task"], tasks, round
                yield Task(own, kept, tirx.Cast("int32", stride), *numbers)


def stealing_functions(program: Program) -> dict[str, Any]:
    functions = {}
    for name, define in (("tvmnet_begin", _begin), ("tvmnet_next", _next)):
        with Function() as function:
            headers = Headers(program, function.address("memory", "uint8"))
            define(function, headers, function.integer("thread"))
        functions[name] = function.finish()
    return functions


def _begin(function: Function, headers: Headers, thread: Index) -> None:
    """Where a budget lacks room for all threads' scratch memory, fewer take part in a stage."""
    launch, blocks, tasks, most = map(function.integer, ("launch", "blocks", "tasks", "most"))
    threads, room = headers[thread, "threads"], headers[0, "room"]
    stride = tirx.IntImm("int64", headers.program.thread_bytes - THREAD_HEADER_BYTES)
    headers[thread, "launch"], headers[thread, "team"] = launch, threads
    headers[thread, "stride"], headers[thread, "tasks"] = stride, 1
    for _ in when(both(room > 0, stride * threads > room)):
        needed = let(tirx.Cast("int64", blocks) * THREAD_HEADER_BYTES)
        headers[thread, "stride"] = needed
        headers[thread, "team"] = tirx.min(tirx.truncdiv(room, needed), threads)
    team = headers[thread, "team"]
    for _ in when(both(team > 1, tasks > team)):
        headers[thread, "tasks"] = minimum(divide(tasks, team)[0], most)
        leave_shared_core(headers, thread)
    headers[thread, "owner"] = _NONE


def _next(function: Function, headers: Headers, thread: Index) -> None:
    search = _Search(headers, thread)
    for is_first in branch(equal(headers[thread, "owner"], _NONE)):
        if is_first:
            headers[thread, "limit"] += search.tasks
            headers[thread, "pending"] = 0
        else:
            atomic.increment(headers.field(headers[thread, "owner"], "done"))
    headers[thread, "owner"] = _NONE
    search.run()
    for _ in when(tirx.NE(observer := headers[0, "observer"], tirx.IntImm("int64", 0))):
        call("call_at", observer, headers[thread, "launch"], headers[thread, "owner"])


class _Search:
    """Owners are counted from this thread on. Those before `pending` have no task left to claim."""

    def __init__(self, headers: Headers, thread: Index) -> None:
        self.headers, self.thread = headers, thread
        self.threads, self.team = headers[thread, "threads"], headers[thread, "team"]
        self.tasks = headers[thread, "tasks"]

    def run(self) -> None:
        headers, thread = self.headers, self.thread
        self.limit = headers[thread, "limit"]
        patience, finished = Patience(headers.program), Variable(Vec.index(0), "finished")
        goes_on = Variable(Vec.index(1), "goes_on")
        is_observed = headers[0, "observer"] > 0
        for _ in while_loop(goes_on.current.expr > 0):
            # The lengths that a late thread has read may be a later call's.
            is_open = equal(atomic.load(headers.field(0, "open")), headers[thread, "call"])
            # A look at another's tickets costs it a cache miss, which short stages would feel.
            is_eager = tirx.any(self.tasks > 1, tirx.Not(patience.is_spinning), is_observed)
            reach = choose(both(is_eager, thread < self.team), self.threads, 1)
            self._claim(let(choose(is_open, reach, 0), "reach"))
            goes_on.set(Vec.index(choose(both(is_open, self._is_idle()), 1, 0)))
            for _ in when(goes_on.current.expr > 0):
                self._count(finished)
                for is_over in branch(equal(finished.current.expr, self.threads)):
                    goes_on.set(Vec.index(0)) if is_over else patience.wait()

    def _is_idle(self) -> Condition:
        return equal(self.headers[self.thread, "owner"], _NONE)

    def _owner(self, distance: Index) -> Index:
        owner = let(self.thread + distance, "owner")
        return let(choose(owner < self.threads, owner, owner - self.threads), "owner")

    def _claim(self, reach: Index) -> None:
        headers, thread = self.headers, self.thread
        goes_on = Variable(Vec.index(reach - headers[thread, "pending"]), "goes_on")
        for _ in while_loop(goes_on.current.expr > 0):
            owner = self._owner(headers[thread, "pending"])
            ticket = atomic.load(headers.field(owner, "claimed"))
            for has_task in branch(ticket < self.limit):
                if not has_task:
                    headers[thread, "pending"] += 1
                    continue
                for _ in when(atomic.increment_from(headers.field(owner, "claimed"), ticket)):
                    for is_in_team in branch(owner < self.team):
                        if is_in_team:
                            headers[thread, "owner"] = owner
                            headers[thread, "task"] = ticket - self.limit + self.tasks
                        else:
                            atomic.increment(headers.field(owner, "done"))
            left = choose(self._is_idle(), reach - headers[thread, "pending"], 0)
            goes_on.set(Vec.index(left))

    def _count(self, finished: Variable) -> None:
        """Move on past the owners whose tasks are all done."""
        before = Variable(Vec.index(-1), "before")
        count = finished.current.expr
        for _ in while_loop(both(before.current.expr < count, count < self.threads)):
            before.set(finished.current)
            done = atomic.load(self.headers.field(self._owner(count), "done"))
            finished.add(Vec.index(choose(done < self.limit, 0, 1)))
