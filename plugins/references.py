"""Model references: a directory, or a hub id with an optional @revision."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError

from ppap_framework.errors import ModelError, PPAPError, format_exception


@dataclass(frozen=True)
class ModelLocation:
    """A local directory, or a hub repository at one commit."""

    name: str
    """For `from_pretrained`: an absolute directory, or a hub id."""
    revision: str | None

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def file(self, name: str) -> Path:
        """Return the local path of one of the model's files, downloading it if necessary."""
        if self.revision is None:
            return Path(self.name, name)
        return Path(hf_hub_download(self.name, name, revision=self.revision))


def locate_model(reference: str, index_file: str) -> ModelLocation:
    """Resolve a reference, pinning a hub id to a commit so that saved experts name exact weights.

    Args:
        reference: A directory, `ID` or `ID@REVISION`.
        index_file: A small file in the repository, which is downloaded to find the commit.

    Returns:
        The absolute directory, or the hub id and its commit hash.
    """
    if (directory := Path(reference).expanduser()).is_dir():
        return ModelLocation(str(directory.resolve()), None)
    name, _, revision = reference.partition("@")
    with explain_access_errors(name):
        cached_file = Path(hf_hub_download(name, index_file, revision=revision or None))
    return ModelLocation(name, cached_file.parent.name)


@contextmanager
def explain_access_errors(name: str) -> Iterator[None]:
    """Convert a gated repository's error to a `ModelError` that explains how to authenticate."""
    try:
        yield
    except OSError as error:
        cause = error if isinstance(error, GatedRepoError) else error.__cause__
        if not isinstance(cause, GatedRepoError):
            raise
        raise ModelError(
            f"{name} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN. "
            f"Hub response: {' '.join(str(cause).split())}"
        ) from error


@contextmanager
def explain_download_errors(reference: str) -> Iterator[None]:
    """Convert a failed download of the backbone `reference` to a `ModelError` that lists alternatives."""
    try:
        yield
    except OSError as error:
        raise ModelError(
            f"Cannot download the backbone {reference} ({format_exception(error)}). Check the name and the "
            "connection, or pass another model as backbone= (--backbone): hf:ID, timm:NAME, "
            "torchvision:NAME, a local copy as hf:PATH, timm:PATH, onnx:PATH, midas:FILE or "
            "torchvision:NAME:FILE, or an nn.Module."
        ) from error


@contextmanager
def explain_load_errors(scheme: str, name: str, advice: str) -> Iterator[None]:
    """Convert a failure to load a backbone to a `ModelError`.

    Args:
        scheme: The reference's prefix, such as `hf`.
        name: A local path, or the name of a model to download.
        advice: What the files must contain. It ends the message if `name` is a local path.
    """
    if not Path(name).expanduser().exists():
        with explain_download_errors(f"{scheme}:{name}"), explain_access_errors(name):
            yield
        return
    try:
        yield
    except PPAPError:
        raise
    except Exception as error:
        raise ModelError(f"Cannot load {scheme}:{name} ({format_exception(error)}). {advice}") from error
