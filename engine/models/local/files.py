"""The embedded models' files: downloaded by name once, then read from the user's cache."""

import io
import logging
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from filelock import FileLock
from platformdirs import user_cache_path

from llmobs_tui.engine.core.config.models import ModelConfig, Role
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.models.chat import ModelError

# What is going on, bytes done, and bytes in all where that is known.
Progress: TypeAlias = Callable[[str, int, int | None], None]

_LIBRARIES = ("ctranslate2", "huggingface_hub", "numpy", "onnxruntime", "tokenizers")
_CHAT_FILES = ("config.json", "vocab.json", "tokenizer.json", "model.safetensors")


class DownloadFailed(ModelError):
    title = "Download failed"

    def __init__(self, message: str) -> None:
        super().__init__(message, "access")


@dataclass(frozen=True)
class HubModel:
    repository: str
    files: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.repository.partition("/")[2]

    @property
    def label(self) -> str:
        """How a run names this model as an author."""
        return f"local:{self.name}"

    @property
    def folder(self) -> Path:
        """Exists only when the model is whole and ready to load."""
        return user_cache_path("llmobs-tui") / "models" / self.name


EMBEDDER = HubModel("Xenova/all-MiniLM-L6-v2", ("tokenizer.json", "onnx/model.onnx"))
_CHAT_MODELS = (
    HubModel("HuggingFaceTB/SmolLM2-360M-Instruct", _CHAT_FILES),
    HubModel("HuggingFaceTB/SmolLM2-135M-Instruct", _CHAT_FILES),
)


def chat_model(name: str | None = None) -> HubModel:
    """The model that `[model] name` means, with or without its publisher."""
    for model in _CHAT_MODELS:
        if not name or name.lower() in (model.name.lower(), model.repository.lower()):
            return model
    raise InputError(
        f'provider = "local" has no model named "{name}". Leave `name` out, or use '
        f"{' or '.join(model.name for model in _CHAT_MODELS)}. For any other model on this "
        'machine, serve it and use provider = "openai" with its base_url.'
    )


def check_installed() -> None:
    if missing := [library for library in _LIBRARIES if find_spec(library) is None]:
        raise InputError(
            f"The embedded model needs the `local` extra ({', '.join(missing)} not installed). "
            "In the checkout of llmobs-tui, run: pip install '.[local]'"
        )


def fetch(model: HubModel, progress: Progress = lambda step, done, total: None) -> Path:
    """The model's folder. Only the first call on a machine uses the network."""
    if not model.folder.is_dir():
        check_installed()
        try:
            model.folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{model.folder}.lock"):
                if not model.folder.is_dir():
                    _install(model, progress)
        except OSError as error:
            raise DownloadFailed(f"{model.name} cannot be stored: {error}") from error
    return model.folder


def _install(model: HubModel, progress: Progress) -> None:
    # One fixed name, so that the next try takes over what a killed one left.
    draft = Path(f"{model.folder}.partial")
    ready = downloaded = draft / "downloaded"
    for file in model.files:
        _download(model, file, downloaded, progress)
    try:
        if model in _CHAT_MODELS:
            from llmobs_tui.engine.models.local.conversion import convert

            progress(f"Converting {model.name}", 0, None)
            ready = draft / "converted"
            convert(downloaded, ready)
        ready.rename(model.folder)
    except (ValueError, KeyError) as error:
        raise DownloadFailed(
            f"The files of {model.repository} are damaged ({error!r}). Try again."
        ) from error
    finally:
        shutil.rmtree(draft)


def _download(model: HubModel, file: str, into: Path, progress: Progress) -> None:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm  # type: ignore[import-untyped]

    class Reporter(tqdm):  # type: ignore[misc]
        """The hub's client reports only to a tqdm. This one draws nothing."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"file": io.StringIO(), "disable": False})

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            progress(f"Downloading {model.name}: {file}", self.n, self.total)

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        hf_hub_download(model.repository, file, local_dir=into, tqdm_class=Reporter)
    # The client lets its HTTP library's errors through, and that library varies by version.
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise DownloadFailed(
            f"{file} of {model.repository} could not be downloaded from Hugging Face: {cause}\n"
            "Check the network and HTTPS_PROXY, or set HF_ENDPOINT to a mirror. The model is "
            f"needed once only: a copy of another machine's goes in {model.folder}."
        ) from error


def embedded_models(model: ModelConfig | None, roles: Iterable[Role]) -> list[HubModel]:
    """Those that the roles with the provider `local` need."""
    needed = []
    for role in roles:
        if model is None or (settings := model.for_role(role)).provider != "local":
            continue
        if role in ("synthesizer", "proposer"):
            needed.append(EMBEDDER)
        if role != "synthesizer":
            needed.append(chat_model(settings.name))
    return needed
