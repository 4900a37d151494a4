"""Where a published model lies: in a folder, or on the Hugging Face Hub and in its cache."""

from __future__ import annotations

import hashlib
import logging
from functools import cached_property
from pathlib import Path, PurePosixPath

from compiler.families.files import CONFIG, WEIGHTS, Files
from runtime.errors import UserError

_log = logging.getLogger(__name__)

_INDEX = f"{WEIGHTS}.index.json"
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf")
_SECONDS_TO_ANSWER = 10


class Repository(Files):
    """A folder as `save_pretrained` writes it."""

    revision: str | None = None  # the Hub's commit

    def __init__(self, title: str, folder: Path) -> None:
        self.title, self.folder = title, folder
        found = (*folder.glob("*"), *folder.glob("*/*.json"))
        self.names = {path.relative_to(folder).as_posix() for path in found if path.is_file()}

    def path(self, name: str) -> Path:
        return self.folder / name

    def read(self, name: str) -> bytes:
        try:
            return self.path(name).read_bytes()
        except OSError as error:
            raise self.damaged(name, error.strerror) from error

    def weight_files(self) -> list[str]:
        """Their names. None is downloaded yet."""
        if WEIGHTS in self.names:
            return [WEIGHTS]
        if _INDEX not in self.names:
            raise self._without_weights()
        places = self.json(_INDEX).get("weight_map")
        if not isinstance(places, dict) or not places:
            raise self.damaged(_INDEX, "it has no weight_map")
        shards = sorted(set(map(str, places.values())))
        if absent := [shard for shard in shards if shard not in self.names]:
            raise UserError(f"{self.title} lacks {absent[0]}, which its {_INDEX} lists")
        return shards

    @cached_property
    def stamp(self) -> str:
        """Equal for two that hold the same model."""
        digest = hashlib.sha256(self.read(CONFIG))
        for name in self.weight_files():
            with self.path(name).open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()

    def _without_weights(self) -> UserError:
        others = sorted(one for one in self.names if PurePosixPath(one).suffix in _OTHER_WEIGHTS)
        if not others:
            return UserError(f"{self.title} has no weights: there is no {WEIGHTS}")
        return UserError(
            f"{self.title} has {others[0]} but no {WEIGHTS}, and tvmnet reads only safetensors, "
            "which cannot run code\nhelp: if you trust it, load it with Transformers, "
            "`save_pretrained` it, and give that folder"
        )


class _OnHub(Repository):
    """Each file is downloaded when it is first needed."""

    def __init__(self, name: str, revision: str | None) -> None:
        import huggingface_hub as hub

        self.title, self._failure = name, None
        try:
            listing = hub.model_info(name, revision=revision, timeout=_SECONDS_TO_ANSWER)
        except Exception as error:  # also those of whichever HTTP library it uses
            self._failure = _explained(error, name, revision)
            is_named_well = not isinstance(error, hub.errors.HFValidationError)
            cached = is_named_well and hub.try_to_load_from_cache(name, CONFIG, revision=revision)
            if not isinstance(cached, str):
                raise self._failure from error
            _log.warning("the Hub is not available, so only the cached files of %s are read", name)
            super().__init__(name, Path(cached).parent)
        else:
            self.names = {file.rfilename for file in listing.siblings or ()}
            _require_config(self)
            self.folder = self._download(CONFIG, revision).parent
        self.revision = self.folder.name

    def path(self, name: str) -> Path:
        cached = self.folder / name
        return cached if cached.is_file() else self._download(name, self.revision)

    @cached_property
    def stamp(self) -> str:
        return self.folder.name

    def _download(self, name: str, revision: str | None) -> Path:
        import huggingface_hub as hub

        try:
            return Path(hub.hf_hub_download(self.title, name, revision=revision))
        except Exception as error:
            raise _explained(error, self.title, revision) from error

    def _without_weights(self) -> UserError:
        return self._failure or super()._without_weights()


def local_folder(source: str, revision: str | None, base: Path) -> Path | None:
    """The folder that a source names, present or not. As in Transformers, folders go first."""
    path = base / Path(source).expanduser()
    is_path = source.startswith((".", "/", "~")) or source.count("/") > 1 or source.endswith("/")
    return path if is_path or (revision is None and path.exists()) else None


def open_repository(source: str, revision: str | None = None, base: Path = Path()) -> Repository:
    """`base` is where a relative folder starts."""
    folder = local_folder(source, revision, base)
    if folder is None:
        return _OnHub(source, revision)
    if not folder.is_dir():
        raise UserError(
            f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}\n"
            "help: give a folder as `save_pretrained` writes it, or a name on the Hugging Face Hub"
        )
    if revision is not None:
        raise UserError(f"{source} is a folder, which has no revisions\nhelp: take `revision` out")
    repository = Repository(source, folder)
    _require_config(repository)
    return repository


def _require_config(repository: Repository) -> None:
    if CONFIG not in repository.names:
        raise UserError(f"{repository.title} is not a Transformers model: it has no {CONFIG}")


def _explained(error: Exception, name: str, revision: str | None) -> UserError:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    help = "check the network, or give a folder that holds the model"
    match error:
        case errors.GatedRepoError():
            message = f"{name} is gated: its owners choose who may download it"
            help = f"ask for access on its page on the Hub; then {log_in}"
        case errors.RevisionNotFoundError():
            message = f"{name} has no revision '{revision}'"
            help = "give one of its commits, tags or branches"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            message = f"{name} is neither a folder nor a model on the Hugging Face Hub"
            help = f"a name is like google-bert/bert-base-uncased; for a private model, {log_in}"
        case errors.OfflineModeIsEnabled():
            message = f"{name} is not in the cache, and HF_HUB_OFFLINE forbids downloading it"
            help = "unset that, or give a folder that holds the model"
        case errors.HfHubHTTPError():
            wanted = name if revision is None else f"{name} at revision '{revision}'"
            status = f"{error.response.status_code} {error.response.reason_phrase}"
            message = f"the Hugging Face Hub does not give {wanted}: {status}"
            help = f"check the name; for a private or gated model, {log_in}"
        case OSError(filename=str() as path):
            message = f"cannot keep {name} in the cache, at {path}: {error.strerror}"
            help = "HF_HOME chooses another place"
        case _:
            cause = str(error).partition("\n")[0] or type(error).__name__
            message = f"cannot reach the Hugging Face Hub for {name}, and it is not cached: {cause}"
    return UserError(f"{message}\nhelp: {help}")
