"""The files of a Hugging Face checkpoint, in a directory or on the Hub."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from jmoe.core.extras import import_extra
from jmoe.interop.safetensors_files import DTYPES, Replacements, SafetensorsFile

Source = str | os.PathLike[str]
Edit = Callable[[np.ndarray], None]  # Mutates a tensor in place.

CONFIG_FILE, WEIGHTS_FILE, INDEX_FILE = (
    "config.json",
    "model.safetensors",
    "model.safetensors.index.json",
)
ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
INTEGER_DTYPES = ("I64", "I32")
FLOAT_DTYPES = ("F32", "BF16", "F16")
# The files that are copied with the weights. Weights in other formats would be stale.
AUXILIARY_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.md", "*.py", "LICENSE*"]
AUXILIARY_FILES += ["NOTICE*", "*.tiktoken", "additional_chat_templates/*.jinja"]
TOKENIZER_FILES = ["tokenizer_config.json", "tokenizer.json"]


class UncachedFileError(FileNotFoundError):
    """A file may exist on the Hub, but is not in the cache and cannot be downloaded."""


class Checkpoint:
    """Reads tensors by name. A file is downloaded and opened only when it is needed.

    Args:
        source: a directory, or a model's name on the Hub.
        revision: on the Hub, a branch, tag or commit.
    """

    config_file: ClassVar[str] = CONFIG_FILE
    weights_files: ClassVar[tuple[str, ...]] = WEIGHTS_FILE, INDEX_FILE  # In transformers' order.

    def __init__(self, source: Source, revision: str | None = None):
        self.source = os.path.expanduser(source)
        self.revision = revision
        self.on_hub = not os.path.isdir(self.source)
        self._open_files: dict[str, Any] = {}
        self._readers: dict[str, SafetensorsFile] = {}
        looks_like_path = self.source.startswith((".", "/", "~")) or self.source.count("/") > 1
        if self.on_hub and (looks_like_path or not isinstance(source, str)):
            raise FileNotFoundError(
                f"{self.source} is not a directory. Pass the one that holds {self.config_file}, "
                'or a name on the Hub, such as "allenai/OLMoE-1B-7B-0924".'
            )

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of `config_file`."""
        return _read_json(self._fetch_file(self.config_file))

    @cached_property
    def files(self) -> dict[str, str]:
        """For each tensor, the name of its file."""
        if self._weights_path.suffix == ".json":
            return _read_weight_map(self._weights_path)
        name = self._weights_path.name
        return dict.fromkeys(self._open_file(name).keys(), name)

    @cached_property
    def _weights_path(self) -> Path:
        """The index, or else the only file of weights."""
        configured_name = self.config.get("transformers_weights")
        if not isinstance(configured_name, str | None):
            raise ValueError(
                f"{self.source}/{CONFIG_FILE} has transformers_weights={configured_name!r}, but "
                "jmoe needs a file name."
            )
        names = [configured_name] if configured_name else list(self.weights_files)
        path = self._find_first_file(names)
        if path is None:
            raise FileNotFoundError(
                f"{self.source} has no {' or '.join(names)}. If its weights are .bin files, "
                "load it with transformers and call save_pretrained, which writes safetensors."
            )
        return path

    def get_dtype(self, key: str) -> str:
        """Returns a tensor's dtype, as safetensors names it."""
        return self._get_slice(key).get_dtype()

    def get_shape(self, key: str) -> tuple[int, ...]:
        """Returns a tensor's shape, without reading it."""
        return tuple(self._get_slice(key).get_shape())

    def check_tensor(self, key: str, shape: tuple[int, ...], is_integer: bool = False) -> np.dtype:
        """Requires a floating-point or integer tensor of this shape, and returns its dtype."""
        dtypes = INTEGER_DTYPES if is_integer else FLOAT_DTYPES
        if (dtype := self.get_dtype(key)) not in dtypes:
            raise ValueError(f"{key} has dtype {dtype}, but jmoe needs {' or '.join(dtypes)}.")
        if (actual := self.get_shape(key)) != shape:
            raise ValueError(f"{key} has shape {actual}, but {self.config_file} implies {shape}.")
        return DTYPES[dtype]

    def read_tensor(self, key: str, rows: slice = slice(None)) -> np.ndarray:
        """Reads a tensor, or a slice of its first axis."""
        self._get_slice(key)  # Opens and validates its file.
        return self._readers[self.files[key]].read_tensor(key, rows)

    def copy_to(
        self,
        destination: Source,
        edits: Mapping[str, list[Edit]],
        replacements: Replacements,
        config_updates: Mapping[str, Any],
    ) -> None:
        """Writes a copy with some tensors changed. Its files appear only once all are complete.

        Args:
            destination: a new or empty directory.
            edits: the changes to each tensor of the copy. The others, of any dtype, are not read.
            replacements: for a tensor's name, the new tensors that replace it, initially zeros.
            config_updates: the fields of `config.json` that change.
        """
        with create_directory(destination) as directory:
            for name, path in self._list_auxiliary_files().items():
                (directory / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, directory / name)
            files = {
                new_key: name
                for key, name in self.files.items()
                for new_key in replacements.get(key, [key])
            }
            size_change = 0
            for name in set(files.values()):
                if any(self.files[key] == name for key in replacements):
                    source = SafetensorsFile(self._fetch_file(name))
                    size_change += source.copy_with_replacements(directory / name, replacements)
                else:
                    shutil.copyfile(self._fetch_file(name), directory / name)
                if file_edits := {key: edits[key] for key in edits if files[key] == name}:
                    _edit_tensors(SafetensorsFile(directory / name), file_edits)
            if config_updates:
                write_json(directory / CONFIG_FILE, self.config | dict(config_updates))
            if replacements and self._weights_path.suffix == ".json":
                _update_index(directory / self._weights_path.name, files, size_change)

    def _get_slice(self, key: str) -> Any:
        if key not in self.files:
            raise ValueError(f"{self.source} lacks the tensor {key}.")
        file = self._open_file(self.files[key])
        try:
            return file.get_slice(key)
        except import_extra("safetensors", "hf").SafetensorError:
            raise ValueError(
                f"{self.source} lacks the tensor {key}: the index's weight_map names "
                f"{self.files[key]}, which does not have it."
            ) from None

    def _list_auxiliary_files(self) -> dict[str, Path]:
        directory = self._download_auxiliary_files() if self.on_hub else self.source
        paths = [path for pattern in AUXILIARY_FILES for path in Path(directory).glob(pattern)]
        paths = [path for path in paths if path.is_file() and ".bin." not in path.name]
        return {str(path.relative_to(directory)): path for path in paths}

    def _download_auxiliary_files(self) -> Path:
        """Returns the snapshot directory, and requires that it has all of the auxiliary files."""
        hub = _import_hub()
        with contextlib.suppress(hub.errors.LocalEntryNotFoundError):  # The loops name the file.
            hub.snapshot_download(
                self.source, revision=self.revision, allow_patterns=AUXILIARY_FILES
            )
        try:
            names = [f.path for f in hub.get_cached_repo_tree(self.source, revision=self.revision)]
        except hub.errors.CachedRepoTreeNotFoundError:
            # Offline and with no file list, snapshot_download accepts any partial snapshot.
            for name in TOKENIZER_FILES:
                self._find_first_file([name])
        else:
            for name in hub.utils.filter_repo_objects(names, allow_patterns=AUXILIARY_FILES):
                self._download_file(name)
        return self._download_file(CONFIG_FILE).parent

    def _open_file(self, name: str) -> Any:
        if name not in self._open_files:
            safetensors, path = import_extra("safetensors", "hf"), self._fetch_file(name)
            try:
                self._open_files[name] = safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is corrupt ({error}). Download it again.") from None
            self._readers[name] = SafetensorsFile(path)
        return self._open_files[name]

    def _fetch_file(self, name: str) -> Path:
        if Path(name).name != name:
            raise ValueError(
                f"{self.source} has weights in {name!r}, outside the directory of {CONFIG_FILE}."
            )
        if self.on_hub:
            return self._download_file(name)
        if not (path := Path(self.source, name)).is_file():
            raise FileNotFoundError(f"{self.source} lacks the file {name}.")
        return path

    def _download_file(self, name: str) -> Path:
        hub = _import_hub()
        try:
            return Path(hub.hf_hub_download(self.source, name, revision=self.revision))
        except hub.errors.LocalEntryNotFoundError as error:
            cached = hub.try_to_load_from_cache(self.source, name, revision=self.revision)
            if cached is not None:  # The cache records that the repository has no such file.
                raise FileNotFoundError(f"{self.source} lacks the file {name}.") from None
            raise self._make_uncached_error([name]) from error
        except hub.errors.EntryNotFoundError as error:
            raise FileNotFoundError(f"{self.source} lacks the file {name}.") from error

    def _find_first_file(self, names: list[str]) -> Path | None:
        """Returns the first of these files that exists, or None if all are known not to."""
        uncached = []
        for name in names:
            try:
                return self._fetch_file(name)
            except UncachedFileError:
                uncached.append(name)
            except FileNotFoundError:
                continue
        if uncached:
            raise self._make_uncached_error(uncached)
        return None

    def _make_uncached_error(self, names: list[str]) -> UncachedFileError:
        return UncachedFileError(
            f"{' or '.join(names)} of {self.source} is not in the Hugging Face cache, and the Hub "
            "is unreachable or HF_HUB_OFFLINE is set. Repeat this call once with network access."
        )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Download it again.") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(contents).__name__}.")
    return contents


def write_json(path: Path, contents: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n", "utf-8")


def _edit_tensors(file: SafetensorsFile, edits: Mapping[str, list[Edit]]) -> None:
    for key, changes in edits.items():
        tensor = file.read_tensor(key)
        for edit in changes:
            edit(tensor)
        file.write_tensor(key, tensor)


def _update_index(path: Path, files: Mapping[str, str], size_change: int) -> None:
    index = _read_json(path) | {"weight_map": files}
    if isinstance(metadata := index.get("metadata"), dict) and "total_size" in metadata:
        metadata["total_size"] += size_change
    write_json(path, index)


def _read_weight_map(path: Path) -> dict[str, str]:
    weight_map = _read_json(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{path} needs a weight_map: an object from tensor names to file names.")
    for key, name in weight_map.items():
        if not (isinstance(name, str) and name):
            raise ValueError(
                f"{path} has weight_map[{key!r}]={name!r}, but jmoe needs a file name."
            )
    return weight_map


def _import_hub() -> Any:
    for submodule in ("errors", "utils"):  # The package does not import them itself.
        import_extra(f"huggingface_hub.{submodule}", "hf")
    return import_extra("huggingface_hub", "hf")


@contextlib.contextmanager
def create_directory(destination: Source) -> Iterator[Path]:
    """Yields a temporary directory, and on success moves its contents to `destination`.

    A directory that exists is kept, since it may be a link, a mount point or the working directory.
    """
    if "://" in os.fspath(destination):
        raise ValueError(f"destination must be a local directory, got the URL {destination}.")
    destination = Path(os.path.expanduser(destination))
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise FileExistsError(f"{destination} exists and is not empty. Pass a new directory.")
    destination = destination.resolve()
    is_new = not destination.exists()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        dir=destination.parent if is_new else destination
    ) as temporary:
        directory = Path(temporary, "checkpoint")
        directory.mkdir()
        yield directory
        if is_new:
            directory.replace(destination)
        else:  # Nothing loads without the config, so it is moved last.
            configs = CONFIG_FILE, ADAPTER_CONFIG_FILE
            for path in sorted(directory.iterdir(), key=lambda path: path.name in configs):
                path.replace(destination / path.name)
