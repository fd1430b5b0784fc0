"""Modules that accelerate has spread over devices, the CPU's memory and the disk."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def _hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def is_offloaded(module: nn.Module) -> bool:
    return any(getattr(hook, "offload", False) for hook in _hooks(module))


@contextlib.contextmanager
def onloaded(module: nn.Module) -> Iterator[None]:
    """Its own parameters have their values meanwhile, on the device that runs it."""
    with contextlib.ExitStack() as stack:
        for hook in _hooks(module):
            if getattr(hook, "offload", False):
                stack.callback(hook.post_forward, module, None)
                hook.pre_forward(module)
        yield


def place_like(layer: nn.Module, plain: nn.Module) -> None:
    """Have it run where `plain` does. One that replaces an offloaded module waits in the CPU's memory."""
    devices = [d for hook in _hooks(plain) if (d := getattr(hook, "execution_device", None)) is not None]
    if not devices:
        return
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    add_hook_to_module(layer, AlignDevicesHook(devices[0]))
    if is_offloaded(plain) and torch.device(devices[0]).type != "cpu":
        _move("cpu", layer)
        layer.register_forward_pre_hook(functools.partial(_move, devices[0]))
        layer.register_forward_hook(functools.partial(_move, "cpu"), always_call=True)


def _move(device: Any, layer: nn.Module, *unused: Any) -> None:
    """Submodules have hooks of their own."""
    layer._apply(lambda x: x.to(device), recurse=False)  # type: ignore[no-untyped-call]
