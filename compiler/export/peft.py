"""Writes what training added to a published model, as the folder that PEFT loads on top of it."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator
from pathlib import Path

from compiler.export.folder import write_folder
from compiler.export.tuned import Tuned
from compiler.families.design import Design
from compiler.families.files import CONFIG, Json, encode_json
from compiler.families.recognising import Unlike
from compiler.layers.adapter import DOWN, UP, Adapted
from compiler.package.importing import aliases_of, named
from compiler.package.pretrained import BASE, digest_of
from compiler.package.source import Location

_log = logging.getLogger(__name__)

_SETTINGS, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_INSTEAD = "--format transformers writes the whole model"


def export_peft(artifact: Location, out: Location | None) -> Path:
    tuned = Tuned(artifact, "PEFT")
    network, base = tuned.network, tuned.source.json(BASE)
    if (adapter := network.settings.adapter) is None:
        raise tuned.refused("its spec has no `adapter`", _INSTEAD)
    try:
        design = tuned.design(tuned.source.json(CONFIG))
    except Unlike as difference:
        cause = f"it is no longer the model that {tuned.source.title} is: {difference}"
        raise tuned.refused(cause, f"undo that edit; or {_INSTEAD}") from None
    if not base:
        cause = f"its weights came from --params, and may not be those of {tuned.source.title}"
        raise tuned.refused(cause, _INSTEAD)

    digests = base["digests"]
    changed = [n for n, one in tuned.unmerged().items() if digest_of(one) != digests.get(n)]
    if (tied := aliases_of(network).get(f"{tuned.family.last_layer}.weight")) in changed:
        cause = f"{tied} is no longer the source's, and PEFT would untie it from the head"
        raise tuned.refused(cause, _INSTEAD)
    whole = _modules_to_save(tuned, design, [n for n in changed if not n.endswith(".bias")])
    adapted = [one for one in tuned.meta["adapter"]["layers"] if not _is_within(one, whole)]
    if not adapted:
        raise tuned.refused("every layer with an adapter has changed its own weight too", _INSTEAD)

    everything = tuned.merged() | tuned.counters()
    tensors = {name: one for name, one in everything.items() if _is_within(name, whole)}
    biases = [name for name in changed if name not in tensors]
    for name in biases:
        layer = _parent(name)
        tensors[f"{layer}.base_layer.bias" if layer in adapted else name] = everything[name]
    for name in (f"{layer}.{half}" for layer in adapted for half in (DOWN, UP)):
        tensors[name] = tuned.tensors[name]
    layers = (node.layer for node in network.nodes)
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": base["name"],
        "revision": base["revision"],
        **_task(design),
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": _target_modules(tuned, adapted),
        "fan_in_fan_out": any(isinstance(one, Adapted) and one.transposed for one in layers),
        "modules_to_save": whole or None,
        "bias": "all" if biases else "none",
        "inference_mode": True,
    }
    path = Path(f"{network.name}-adapter" if out is None else out)
    weights = {_PREFIX + name: one for name, one in tensors.items()}
    replaced = write_folder(path, {_SETTINGS: encode_json(settings)}, _WEIGHTS, weights)
    note = "; it replaced an earlier export" * replaced
    _log.info("exported %s to %s, as an adapter for %s%s", network.name, path, base["name"], note)
    if whole or biases:
        _log.info("it also holds %s", named([*whole, *biases]))
    tuned.warn_of_rounding()
    return path


def _modules_to_save(tuned: Tuned, design: Design, changed: Collection[str]) -> list[str]:
    """Those that PEFT replaces whole. It expects a classifier's head among them."""
    modules = {*map(_parent, changed)}
    if design.outputs:
        modules |= {name.partition(".")[0] for name in tuned.tensors} - {tuned.family.prefix}
    return sorted(module for module in modules if not _is_within(_parent(module), modules))


def _target_modules(tuned: Tuned, adapted: Collection[str]) -> list[str]:
    """Servers expect names such as q_proj. Only for a language model are all its modules known."""
    short = {layer.rpartition(".")[2] for layer in adapted}
    modules = {module for name in tuned.unmerged() for module in _ancestry(_parent(name))}
    matched = {module for module in modules if module.rpartition(".")[2] in short}
    return sorted(short) if tuned.family.generates and matched == {*adapted} else [*adapted]


def _task(design: Design) -> Json:
    family = design.family
    if family.reads == "text":
        other = "SEQ_CLS" if design.outputs else "FEATURE_EXTRACTION"
        return {"task_type": "CAUSAL_LM" if family.generates else other}
    own = family.head_class if design.outputs else family.body_class
    return {"auto_mapping": {"base_model_class": own, "parent_library": "transformers"}}


def _is_within(name: str, modules: Collection[str]) -> bool:
    return any(one in modules for one in _ancestry(name))


def _ancestry(name: str) -> Iterator[str]:
    while name:
        yield name
        name = _parent(name)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
