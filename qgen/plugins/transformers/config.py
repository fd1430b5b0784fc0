"""What `quantization_config` says."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from qgen.checkpoints.formats import native
from qgen.compiler import catalog
from qgen.runtime.core.scheme import Scheme, resolve, restore

Described = str | dict[str, str] | None
"""A built-in scheme's name, or another's name and spec."""


@register_quantization_config(native.KEY)
class QgenConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Tells `from_pretrained` to quantize a model as it loads.

    Args:
        weights: the scheme of the linear layers' and experts' weights.
        activations: the scheme of their inputs, if those are quantized too.
        skip: patterns such as "*.down_proj", for layers to leave beside heads and routers.
    """

    def __init__(
        self, weights: Scheme | str, activations: Scheme | str | None = None, skip: Iterable[str] = ()
    ) -> None:
        self.quant_method = native.KEY
        self.weights = _described(resolve(weights))
        self.activations = None if activations is None else _described(resolve(activations))
        self.skip = [skip] if isinstance(skip, str) else list(skip)

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """No scheme is looked up: a checkpoint's tensors bring their own."""
        config: Any = cls.__new__(cls)
        config.quant_method = native.KEY
        config.weights, config.activations = config_dict.get("weights"), config_dict.get("activations")
        config.skip = config_dict.get("skip", [])
        vars(config).update({key: config_dict[key] for key in ("version", "names") if key in config_dict})
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QgenConfig) and self.to_dict() == other.to_dict()


class Request(QgenConfig):
    """Carries a checkpoint through `from_pretrained`, in a function so that copies of the config share it."""

    def __init__(self, loader: Callable[[], Any]) -> None:
        self.quant_method, self.loader = native.KEY, loader

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


def _described(scheme: Scheme) -> Described:
    built_in = scheme.name in catalog.schemes() and catalog.scheme(scheme.name) == scheme
    return scheme.name if built_in else {"name": scheme.name, "spec": scheme.text}


def scheme_of(described: Described) -> Scheme | None:
    if isinstance(described, dict):
        return restore(described["name"], described["spec"])
    return None if described is None else resolve(described)
