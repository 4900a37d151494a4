"""Counters of 64 bits that threads share. What a thread wrote before it changes one, whoever reads
the new value sees too.
"""

from __future__ import annotations

from tvm import tirx

from compiler.tir.builder import Condition, Expr, call, let
from compiler.tir.memory import Pointer

# TVM cannot name these instructions, nor call through a pointer.
LLVM_INSTRUCTIONS = """
define i64 @atomic_load(ptr %counter) {
  fence acquire
  %value = load atomic i64, ptr %counter acquire, align 8
  ret i64 %value
}

define void @atomic_store(ptr %counter, i64 %value) {
  store atomic i64 %value, ptr %counter release, align 8
  fence release
  ret void
}

define void @atomic_increment(ptr %counter) {
  atomicrmw add ptr %counter, i64 1 release, align 8
  ret void
}

define i32 @atomic_increment_from(ptr %counter, i64 %old) {
  %new = add i64 %old, 1
  %outcome = cmpxchg ptr %counter, i64 %old, i64 %new acquire acquire, align 8
  %succeeded = extractvalue { i64, i1 } %outcome, 1
  %result = zext i1 %succeeded to i32
  ret i32 %result
}

define void @call_at(i64 %address, i32 %first, i32 %second) {
  %function = inttoptr i64 %address to ptr
  call void %function(i32 %first, i32 %second)
  ret void
}
"""


def load(counter: Pointer) -> Expr:
    """No load, before it or after, changes places with it."""
    return let(tirx.call_extern("int64", "atomic_load", counter.address()), "counted")


def store(counter: Pointer, value: Expr) -> None:
    """No store, before it or after, changes places with it."""
    call("atomic_store", counter.address(), tirx.Cast("int64", value))


def increment(counter: Pointer) -> None:
    call("atomic_increment", counter.address())


def increment_from(counter: Pointer, old: Expr) -> Condition:
    """Only if it still holds `old`. Gives whether it did."""
    return let(tirx.call_extern("int32", "atomic_increment_from", counter.address(), old)) > 0
