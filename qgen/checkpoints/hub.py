"""A model's files on the Hugging Face hub. A file is absent only where the hub says so, or once did."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from qgen.checkpoints.errors import CheckpointError


def download(model: str, name: str) -> Path:
    with _asking(model, name) as hub:
        return Path(hub.hf_hub_download(model, name))


def find(model: str, name: str, snapshot: Path | None = None) -> Path | None:
    """`snapshot` is the folder in the hub's cache that has the model's weights."""
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    with _asking(model, name, snapshot) as hub:
        try:
            return Path(hub.hf_hub_download(model, name))
        except LocalEntryNotFoundError:  # the hub did not answer, and the cache lacks the file
            known = _known_listing(model, snapshot)
            marked = hub.try_to_load_from_cache(model, name) is hub._CACHED_NO_EXIST
            if marked or (known is not None and name not in known):
                return None
            raise
        except EntryNotFoundError:
            return None


def cached(model: str, name: str) -> Path | None:
    with _asking(model, name) as hub:
        return Path(found) if isinstance(found := hub.try_to_load_from_cache(model, name), str) else None


def listing(model: str, snapshot: Path | None = None) -> list[str]:
    """It is kept for later use offline, as the files in the cache do not show which others there are."""
    with _asking(model, "the list of its files", snapshot) as hub:
        try:
            names = sorted(hub.list_repo_files(model))
        except Exception:
            if (known := _known_listing(model, snapshot)) is None:
                raise
            return known
    if snapshot:
        with suppress(OSError):
            _listing_file(model, snapshot).write_text(json.dumps(names), encoding="utf-8")
    return names


def _listing_file(model: str, snapshot: Path) -> Path:
    import huggingface_hub as hub

    return Path(hub.cached_assets_path("qgen", model, "listings"), f"{snapshot.name}.json")


def _known_listing(model: str, snapshot: Path | None) -> list[str] | None:
    """As `listing` kept it, or a recent client when it downloaded the whole model."""
    import huggingface_hub as hub

    if snapshot:
        with suppress(OSError, ValueError):
            return list(json.loads(_listing_file(model, snapshot).read_bytes()))
    with suppress(Exception):
        return sorted(file.path for file in hub.get_cached_repo_tree(model))
    return None


@contextmanager
def _asking(model: str, what: str, snapshot: Path | None = None) -> Iterator[Any]:
    import huggingface_hub as hub

    try:
        yield hub
    except Exception as error:  # each version of the client has an HTTP library with errors of its own
        cause = error.__cause__ or error
        reason = " ".join([line for line in str(cause).splitlines() if line.strip()][:2])
        reason = (reason or type(cause).__name__).rstrip(".")
        if snapshot:
            advice = f"Try again, or name {snapshot} to use only the files that are cached"
            raise CheckpointError(f"{model}: the hub did not give {what}: {reason}. {advice}") from error
        raise CheckpointError(
            f"{model!r} is not a file or folder, and the hub did not give it: {reason} (asked for {what})"
        ) from error
