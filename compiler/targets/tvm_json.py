"""A TVM target, written as JSON, in the terms of the target table.

TVM only logs a CPU or feature that it does not know, and builds generic code. Here it is an error.
"""

from __future__ import annotations

import json
import platform
import re
from collections.abc import Collection
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import tvm

from compiler.targets.llvm import llvm_target
from compiler.targets.table import TARGETS, Target
from runtime.errors import UserError, require_count
from runtime.executors.cuda_architectures import ARCHITECTURES

# The options that are obeyed, by kind. Obeying only some of a target would be a quiet surprise.
_OPTIONS = {"llvm": ("mtriple", "mcpu", "mattr", "num-cores"), "cuda": ("arch",), "c": ()}
# TVM fills these in as it prints a target. They describe the machine, and ask for nothing.
_DESCRIPTIVE = re.compile(
    r"tag|keys|feature\..*|max_.*|thread_warp_size|registers_per_block|l2_cache_size_bytes"
)
_GPUS = tuple(f"sm_{number}" for number in ARCHITECTURES)


def _names(listing: str) -> dict[str, str]:
    return {word.partition("=")[0]: word.rpartition("=")[2] for word in listing.split()}


# The extensions that LLVM uses unasked, as LLVM=Linux where the names differ. Others, such as AES,
# appear only through intrinsics, so a CPU may lack them, as many virtual and low-cost ones do.
_CHECKED = {
    "x86_64": _names(
        "cx16 popcnt ssse3 sse4.1=sse4_1 sse4.2=sse4_2 sse4a lzcnt=abm movbe bmi=bmi1 bmi2 tbm "
        "avx avx2 f16c fma fma4 xop gfni avxvnni=avx_vnni avx512f avx512bw "
        "avx512cd avx512dq avx512vl avx512ifma avx512vbmi avx512vbmi2=avx512_vbmi2 "
        "avx512vnni=avx512_vnni avx512bitalg=avx512_bitalg avx512vpopcntdq=avx512_vpopcntdq "
        "avx512fp16=avx512_fp16"
    ),
    "aarch64": _names(
        "lse=atomics rcpc=lrcpc rcpc-immo=ilrcpc rdm=asimdrdm dotprod=asimddp fullfp16=asimdhp "
        "fp16fml=asimdfhm complxnum=fcma fptoint=frint sha3 bf16 i8mm sve sve2"
    ),
}
# These it uses unasked too, but Linux does not list them, so they are switched off. It lists the
# Arm ones only in its newest kernels, and only if those are configured to.
_UNCHECKABLE = (
    *("avx10.2", "avxifma", "avxneconvert", "avxvnniint8", "avxvnniint16"),
    *("egpr", "ndd", "nf", "ccmp", "cf", "zu", "push2pop2", "ppx"),
    *("sve2p1", "sme", "sme2", "cssc", "mops"),
)


def read_target(text: str) -> Target:
    try:
        options = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the target is not valid JSON: {error}") from error
    return _target(options)


def _target(options: dict[str, Any]) -> Target:
    kind = _choose("target kind", options.get("kind"), _OPTIONS)
    for key in options:
        if not _DESCRIPTIVE.fullmatch(key):
            _choose(f"{kind} option", key, ("kind", "host", *_OPTIONS[kind]))
    # A GPU's kernels are launched from the runtime, so a host is checked but gets no code.
    if "host" in options:
        _check_host(options["host"])
    if kind == "cuda":
        return _gpu(_choose("arch", options.get("arch"), _GPUS))
    return _cpu(options) if kind == "llvm" else TARGETS["c"]


def _check_host(host: object) -> None:
    host = {"kind": host} if isinstance(host, str) else host
    if not isinstance(host, dict) or host.get("kind") != "llvm" or "host" in host:
        raise UserError('a host must be a CPU, such as {"kind": "llvm", "mcpu": "x86-64-v3"}')
    if "mcpu" in host:
        _target(host)
    else:
        _baseline(host)


def _gpu(arch: str) -> Target:
    like = next((one for one in TARGETS.values() if one.cpu == arch), TARGETS["cuda-sm80"])
    return replace(like, name=f"cuda-{arch.replace('_', '')}", cpu=arch)


def _cpu(options: dict[str, Any]) -> Target:
    baseline = _baseline(options)
    known = tvm.target.codegen.llvm_get_cpu_archlist(llvm_target(baseline))
    cpu = _choose(f"{baseline.architecture} mcpu", options.get("mcpu"), list(map(str, known)))
    target = replace(baseline, cpu=cpu, attributes=_attributes(options, baseline))
    enabled = _features(target)
    if lacking := sorted({"neon", "sse4.2", "ssse3", "popcnt"} & _features(baseline) - enabled):
        raise UserError(f"the kernels need {', '.join(lacking)}, which this {cpu} target lacks")

    names = _CHECKED[baseline.architecture]
    features = {names[feature] for feature in enabled & names.keys()}
    # The most capable row that it can stand for gives the vector width, registers and caches.
    rows = (one for one in TARGETS.values() if one.triple == baseline.triple)
    like = next((one for one in rows if features.issuperset(one.features)), baseline)
    changes = [f"-{one}" for one in _UNCHECKABLE if one in enabled]
    # This offers bfloat16. It becomes a needed feature only for a spec that asks for it.
    changes += ["+avx512bf16"] * ("avx512bf16" in enabled)
    return replace(
        like,
        name=cpu,
        cpu=cpu,
        features=tuple(sorted(features)),
        attributes=(*target.attributes, *changes),
        threads=require_count("num-cores", options.get("num-cores", like.threads)),
    )


def _baseline(options: dict[str, Any]) -> Target:
    """The least capable row for a target's triple, which defaults to this machine's."""
    triple = options.get("mtriple", f"{platform.machine()}-linux-gnu")
    rows = {one.architecture: one for one in TARGETS.values() if one.backend == "cpu"}
    choices = {f"{architecture}-linux-gnu": row for architecture, row in rows.items()}
    without_vendor = re.sub(r"^(\w+)-(\w+-)?linux(-gnu)?$", r"\1-linux-gnu", str(triple))
    return choices[_choose("mtriple", without_vendor, choices)]


def _attributes(options: dict[str, Any], baseline: Target) -> tuple[str, ...]:
    given = options.get("mattr", [])
    if not isinstance(given, list) or not all(
        isinstance(one, str) and re.fullmatch(r"[+-][\w.-]+", one) for one in given
    ):
        raise UserError(f'mattr must be a list such as ["+avx2", "-fma"], not {json.dumps(given)}')
    for name in (one[1:] for one in given):
        if name not in _features(replace(baseline, attributes=(f"+{name}",))):
            _choose(f"{baseline.architecture} feature", name, _CHECKED[baseline.architecture])
    return tuple(given)


def _features(target: Target) -> set[str]:
    return set(map(str, tvm.target.codegen.llvm_get_cpu_features(llvm_target(target))))


def _choose(what: str, given: object, choices: Collection[str]) -> str:
    if isinstance(given, str) and given in choices:
        return given
    problem = f"no {what} is given" if given is None else f"unknown {what} {given!r}"
    hint = "".join(f" (did you mean {one}?)" for one in get_close_matches(str(given), choices, 1))
    raise UserError(f"{problem}{hint}; the choices are {', '.join(choices)}")
