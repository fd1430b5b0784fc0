"""What each tensor of a checkpoint is to its model. transformers says so; names are the last resort."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from qgen.checkpoints.checkpoint import Checkpoint
from qgen.extras import MissingExtra, extra
from qgen.nn import structure as modules
from qgen.nn.holder import flipped
from qgen.nn.selection import is_usually_skipped

PIECES = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
"""What checkpoints call the layers of one expert, by the stack that holds them."""
TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
TRANSPOSED_EXPERTS = ("gpt_oss", "llama4", "llama4_text")
LLAMA_LAYOUT = re.compile(
    r"(lm_head|model\.embed_tokens|model\.layers\.\d+\.(self_attn\.([qkvo]|qkv)|mlp\.(gate|up|down|gate_up))_proj)"
    r"\.weight"
)
"""Matrices that every loader takes for what their names say."""
Place = Callable[[str], tuple[str, Any, str | None]]
"""From a stored name to the parameter that it is loaded into, the converter on the way, and its pattern."""


@dataclass(frozen=True)
class Role:
    kind: Literal["linear", "expert", "stack", "other"]
    """An "expert" is a matrix that transformers stacks as it loads, and a "stack" is 3-D in the file."""
    target: str
    """The name of the model's parameter."""
    transposed: bool = False
    """The file has it as [..., K, N]."""
    reworked: bool = False
    """transformers splits, joins or permutes it as it loads, and expects that to need decoding first."""
    pieces: tuple[str, ...] = ()
    """For a stack, the layers of each expert that transformers would load in its place."""
    needs_pieces: bool = False
    """From compressed-tensors it loads the pieces only, and as linear layers."""


@dataclass(frozen=True)
class Structure:
    roles: dict[str, Role]
    linears: list[str] = field(default_factory=list)
    """All the model's `Linear` modules, with those that have no weight in the file."""
    prefix: str = ""
    """That of the base model, which names gain or lose when another class loads them."""
    whole: bool = True
    """Whether the model has no `Linear` but those known here."""
    doubt: str = ""
    """Why transformers might load the tensors under other names."""


def of(source: Checkpoint) -> Structure:
    kind, doubt = source.config.get("model_type"), ""
    if isinstance(kind, str):
        try:
            model = _skeleton(source, kind)
        except MissingExtra as error:
            doubt = f"the layers of a {kind} model are not known; {error}"
        except Exception as error:  # each model raises its own for a config that it dislikes
            doubt = f"transformers cannot build a {kind} model from this config.json ({error})"
        else:
            found = None if model is None else _of_model(source, model)
            if found and any(role.kind != "other" for role in found.roles.values()):
                return found
    matrices = [name for name in source if len(source.meta(name).shape) > 1]
    usual = kind not in TRANSPOSED_MODELS and all(map(LLAMA_LAYOUT.fullmatch, matrices))
    return Structure(_by_name(source), whole=usual or kind is None, doubt="" if usual else doubt)


def _by_name(source: Checkpoint) -> dict[str, Role]:
    named, model = any(name.endswith(".weight") for name in source), source.config.get("model_type")

    def role(name: str) -> Role:
        rank, marked = len(source.meta(name).shape), source.transposed(name)
        if is_usually_skipped(name):
            return Role("other", name)
        if rank == 3 and named and "expert" in name:
            return Role("stack", name, marked or model in TRANSPOSED_EXPERTS)
        if (rank == 2 and name.endswith(".weight")) if named else rank > 1:
            return Role("linear", name, marked or model in TRANSPOSED_MODELS)
        return Role("other", name)

    return {name: role(name) for name in source}


def hollow(source: Checkpoint, dtype: torch.dtype | None) -> nn.Module:
    """The model with its parameters on the meta device, and the buffers that it computes for itself."""

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):  # type: ignore[arg-type]
        model = _skeleton(source, str(source.config.get("model_type")), "cpu", dtype=dtype or source.dtype)
    if model is None:
        raise ValueError(f"transformers has no model for {source.source.name}, which a text needs")
    return model  # type: ignore[no-any-return]


def _skeleton(source: Checkpoint, kind: str, device: str = "meta", **options: Any) -> Any:
    """None if transformers has no model of this type. No foreign code is run."""
    library = extra("transformers", "models")
    if kind not in library.CONFIG_MAPPING:
        return None
    config = library.CONFIG_MAPPING[kind].from_pretrained(source.source.find("config.json"))
    named = [getattr(library, name) for name in config.architectures or () if hasattr(library, name)]
    tables = (library.MODEL_FOR_CAUSAL_LM_MAPPING, library.MODEL_MAPPING)
    build = named[0] if named else next(table[type(config)] for table in tables if type(config) in table)
    with torch.device(device):
        return build._from_config(config, **options or {"attn_implementation": "eager"})


def _weights_to_quantize(model: Any) -> dict[str, bool]:
    """By parameter, whether the model holds it as [..., K, N]."""
    found = {
        f"{name}.{weight}": modules.is_transposed(model.get_submodule(name))
        for name, weights in modules.targets(model).items()
        for weight in weights
    }
    for name, module in model.named_modules():  # these are decoded to run, but their file is still small
        if "Experts" in type(module).__name__ and not modules.is_experts(module):
            own = module.named_parameters(name, recurse=False)
            found |= {key: modules.is_transposed(module) for key, each in own if each.ndim == 3}
    # A file has one of the names of a shared weight, and the other layers would get no scale.
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    return {name: turned for name, turned in found.items() if uses[id(model.get_parameter(name))] == 1}


def placer(model: Any, conversions: list[Any], state: dict[str, Any]) -> Place:
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    def place(name: str) -> tuple[str, Any, str | None]:
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target not in state and name in state:
            return name, None, None
        return target, by_pattern.get(pattern), pattern

    return place


def _of_model(source: Checkpoint, model: Any) -> Structure:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import Transpose
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION as REPLACED

    state = model.state_dict()
    place, wanted = placer(model, get_model_conversion_mapping(model), state), _weights_to_quantize(model)

    def role(name: str) -> Role:
        (target, converter, _), shape = place(name), source.meta(name).shape
        reworked = converter is not None and target in state and name.endswith(".weight")
        if target not in state and re.search(r"\.experts\.\d+\.\w+\.weight$", name) and len(shape) == 2:
            return Role("linear", target)
        if target not in wanted or len(shape) not in (2, 3):
            return Role("other", target, reworked=reworked)
        if len(shape) < state[target].ndim:
            return Role("expert", target, reworked=reworked)
        transposed = wanted[target]
        for step in converter.operations if converter else ():
            if isinstance(step, Transpose):
                stored = flipped(shape, source.transposed(name))
                transposed ^= not (getattr(step, "check_dims", False) and stored == state[target].shape)
        if len(shape) == 2:
            return Role("linear", target, transposed, converter is not None)
        owner = type(model.get_submodule(target.rpartition(".")[0])).__name__
        forced = "compressed-tensors" in REPLACED.get(owner, {}).get("quantization_methods", ())
        return Role("stack", target, transposed, reworked, _pieces(name, target, forced, place), forced)

    linears = [
        name for name, each in model.named_modules(remove_duplicate=False) if isinstance(each, nn.Linear)
    ]
    roles = {name: role(name) for name in source}
    return Structure(roles, linears, model.base_model_prefix, whole=model.base_model is not model)


def _pieces(name: str, target: str, forced: bool, place: Place) -> tuple[str, ...]:
    parent, _, own = name.rpartition(".")
    for layers in PIECES.get(own, ()):
        places = [place(f"{parent}.0.{layer}.weight") for layer in layers]
        if forced or all(found == target and _only_stacks(converter) for found, converter, _ in places):
            return layers
    return ()


def _only_stacks(converter: Any) -> bool:
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
