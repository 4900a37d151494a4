"""meta.json: what an artifact is, and the checksum of each of its files."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from runtime.errors import ArtifactError

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

FORMAT_VERSION = 2

META = "meta.json"
SPEC = "model.tvmnet"
PARAMS = "params.safetensors"

Meta: TypeAlias = Mapping[str, Any]

# A save reads meta.json several times, and the schema takes long over a large model's.
_valid_revisions: set[str] = set()


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def mismatch(path: Path) -> ArtifactError:
    return ArtifactError(f"{path} is truncated or altered: its checksum is not that in {META}")


def seal(meta: Meta, checksums: Mapping[str, str]) -> Meta:
    """Complete `meta` with the checksums of the files and of itself. Any format version stays."""
    # The round trip turns tuples into lists, so this is exactly what a reader will see.
    sealed = json.loads(json.dumps({"format_version": FORMAT_VERSION, **meta}, allow_nan=False))
    sealed["checksums"] = dict(sorted(checksums.items()))
    sealed["revision"] = _revision(sealed)
    _validator().validate(sealed)
    _valid_revisions.add(sealed["revision"])
    return dict(sealed)


def parse_meta(path: Path) -> Meta:
    """Read a meta.json, refusing one that is damaged, altered or too new."""
    try:
        meta = json.loads(path.read_bytes())
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ArtifactError(f"{path} is truncated or damaged: {error}") from error

    version = meta.get("format_version") if isinstance(meta, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ArtifactError(
            f"{path} has format_version {version}, which is newer than this tvmnet reads "
            f"({FORMAT_VERSION}): upgrade tvmnet"
        )
    revision = _revision(meta) if isinstance(meta, dict) else ""
    for fault in () if revision in _valid_revisions else _validator().iter_errors(meta):
        raise ArtifactError(f"{path} is not valid at {fault.json_path}: {fault.message[:200]}")
    if meta.get("revision") != revision:
        raise ArtifactError(f"{path} has been altered: it does not match its own checksum")
    _valid_revisions.add(revision)
    return dict(meta)


def _revision(meta: Meta) -> str:
    content = {key: value for key, value in meta.items() if key != "revision"}
    return checksum(json.dumps(content, sort_keys=True).encode())


@cache
def _validator() -> Validator:
    from jsonschema import Draft202012Validator

    schema = json.loads(Path(__file__).with_name("meta.schema.json").read_bytes())
    return Draft202012Validator(schema)
