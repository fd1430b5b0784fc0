"""Converting a checkpoint, a tensor at a time."""

import functools
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from qgen.checkpoints import companions, files, ownership, plan
from qgen.checkpoints.checkpoint import Checkpoint
from qgen.checkpoints.formats import native
from qgen.checkpoints.plan import Format, Plan
from qgen.checkpoints.read import load
from qgen.checkpoints.staging import Ranks, clear_dead_drafts, staged
from qgen.checkpoints.write import write_file
from qgen.runtime.core.scheme import Scheme, resolve

if TYPE_CHECKING:
    from qgen.models.calibration import Calibration

SHARD_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Converted:
    format: str
    quantized: list[str]
    files: list[str]
    size: int
    """In bytes, of the tensors."""
    notes: list[str]


def convert(
    source: str | os.PathLike[str] | Checkpoint,
    dest: str | os.PathLike[str],
    scheme: Scheme | str,
    *,
    activations: Scheme | str | None = None,
    calibration: "Calibration | Callable[[], Calibration] | None" = None,
    refine: Callable[[Plan, Ranks], AbstractContextManager[Any]] | None = None,
    skip: Iterable[str] = (),
    format: Format = "auto",
    shard_bytes: int = SHARD_BYTES,
    overwrite: bool = False,
    device: torch.device | str = "cpu",
    group: "dist.ProcessGroup | None" = None,
    advance: Callable[[str, float], None] = lambda name, share: None,
) -> Converted:
    """Write a checkpoint with its linear layers' weights in `scheme`. It appears whole, or not at all.

    Args:
        dest: a folder, or a .safetensors file, which has qgen's own format.
        activations: the scheme of those layers' inputs.
        calibration: static scales from `qgen.calibrate`, or a function that the first rank calls for them.
        refine: for `qgen convert`, which gives the plan a mix or calibrated weights while it is written.
        skip: patterns such as "*.down_proj", for weights to leave beside embeddings, heads and routers.
        format: "auto" is compressed-tensors where the schemes have such a form.
        overwrite: replace an earlier result at `dest`, if it holds only what qgen wrote.
        group: a process group whose ranks all call this, and share out the shards.
        advance: told each tensor's name when it is done, and its share of this rank's work.
    """
    if format not in ("auto", "compressed-tensors", "qgen"):
        raise ValueError(f"format must be auto, compressed-tensors or qgen, not {format!r}")
    dest, ranks = Path(dest).expanduser(), Ranks(group)
    weights, inputs = resolve(scheme), resolve(activations) if activations else None
    if (alone := dest.suffix == ".safetensors") and format == "compressed-tensors":
        raise ValueError("compressed-tensors needs a folder, for its config")
    place = dest.resolve()
    ranks.first(lambda: clear_dead_drafts(place.parent))
    if not overwrite:  # before any download
        ranks.first(lambda: ownership.check_free(dest, overwrite))
    checkpoint = source if isinstance(source, Checkpoint) else load(source)
    if any(
        file.absolute().is_relative_to(place) or file.resolve().is_relative_to(place)
        for file in checkpoint.source.files.values()
    ):
        raise ValueError(f"{dest} holds the source, which is never overwritten")
    copies, large = ranks.first(lambda: ({}, []) if alone else _companions(checkpoint, place))
    check = functools.partial(ownership.check_free, dest, overwrite, copies)
    ranks.first(check)
    skip = [skip] if isinstance(skip, str) else skip
    planned = plan.make(
        checkpoint, weights, inputs, calibration is not None, skip, "qgen" if alone else format
    )
    planned.notes += [f"{name} is not copied, as it is too large for a companion file." for name in large]
    if calibration is not None:
        _calibrate(planned, ranks.first(calibration) if callable(calibration) else calibration)
    with refine(planned, ranks) if refine else nullcontext():
        shards = plan.shards(planned, math.inf if alone else shard_bytes)
        return _write(planned, shards, dest, copies, check, ranks, torch.device(device), advance)


def _write(
    planned: Plan,
    shards: list[list[str]],
    dest: Path,
    copies: dict[str, Path],
    check: Callable[[], None],
    ranks: Ranks,
    device: torch.device,
    advance: Callable[[str, float], None],
) -> Converted:
    alone = dest.suffix == ".safetensors"
    names = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    names = [dest.name if alone else files.SINGLE] if len(shards) == 1 else names
    own = list(zip(names, shards, strict=True))[ranks.rank :: ranks.count]
    work = sum(planned.size(name) + 1 for _, shard in own for name in shard)

    def write(file: str, shard: list[str]) -> dict[str, tuple[str, int]]:
        tensors = {}
        for name in shard:
            tensors[name] = planned.converted(name, device)
            advance(name, (planned.size(name) + 1) / work)
        flat, metadata = planned.flatten(tensors)
        write_file(flat, metadata, draft if alone else draft / file)
        return {name: (file, tensor.nbytes) for name, tensor in flat.items()}

    with staged(dest, check, ranks) as draft:
        ranks.first(lambda: None if alone else draft.mkdir())
        written = ranks.each(lambda: [write(*each) for each in own])
        places = dict(sorted(item for of_rank in written for of_file in of_rank for item in of_file.items()))
        if not alone:
            ranks.first(lambda: _describe(planned, places, copies, draft))
    kind = native.KEY if planned.form is None else "compressed-tensors"
    return Converted(
        kind, list(planned.quantized), names, sum(size for _, size in places.values()), planned.notes
    )


def _calibrate(planned: Plan, calibration: "Calibration") -> None:
    """It has the model's names for the modules, which may not be the file's."""
    dtype, roles = planned.source.dtype, planned.weights.roles
    parents = {role.target.rsplit(".", 2)[0]: name.rsplit(".", 2)[0] for name, role in roles.items()}
    for module, scales in calibration.kv.items():
        for name, value in scales._asdict().items():
            planned.extra[f"{parents.get(module, module)}.{name}"] = torch.tensor(
                [max(value, torch.finfo(dtype).tiny)], dtype=dtype
            )
    for name in planned.quantized if planned.static else ():
        modules = (
            each.removesuffix(".weight")
            for each in (planned.structure.roles[planned.weights.origin(name)].target, name)
        )
        if not (given := next(filter(None, map(calibration.inputs.get, modules)), None)):
            raise ValueError(
                f"the calibration has no input scale for {name}: use a text that reaches it, or skip it"
            )
        planned.inputs[name] = given


def _companions(checkpoint: Checkpoint, place: Path) -> tuple[dict[str, Path], list[str]]:
    """A file with no config beside it may lie anywhere, so its neighbours are none of its own."""
    is_loose = not checkpoint.config and Path(checkpoint.source.name).expanduser().is_file()
    return ({}, []) if is_loose else companions.find(checkpoint.source, place)


def _describe(
    planned: Plan, places: dict[str, tuple[str, int]], copies: dict[str, Path], folder: Path
) -> None:
    """The config, the index and the source's other files, such as its tokenizer's."""
    for name, file in copies.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)
    described: dict[str, Any] = {"config.json": _config(planned)}
    if len({file for file, _ in places.values()}) > 1:
        described[files.INDEX] = {
            "metadata": {"total_size": sum(size for _, size in places.values())},
            "weight_map": {name: file for name, (file, _) in places.items()},
        }
    for name, content in described.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    ownership.write_manifest(folder)


def _config(planned: Plan) -> dict[str, Any]:
    config, settings = dict(planned.source.config), planned.config()
    config.pop("compression_config", None)
    if isinstance(inner := config.get("text_config"), dict):
        config["text_config"] = {key: value for key, value in inner.items() if key != "quantization_config"}
    dtype = str(planned.source.dtype).removeprefix("torch.")
    # compressed-tensors decodes these to bf16, which transformers cannot multiply by another dtype.
    if (
        planned.form
        and planned.form.kind in ("nvfp4", "mx")
        and "model_type" in config
        and dtype != "bfloat16"
    ):
        settings["source_dtype"], dtype = dtype, "bfloat16"
        config["dtype"] = dtype
    config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    return config | {"quantization_config": settings}
