"""Triton's interpreter, set up to run the kernels at a bearable speed."""

import dataclasses
import os


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        from triton.runtime import interpreter
    except ImportError:
        return
    _patch_once(interpreter)
    _remember_types(interpreter, interpreter.tl.core)
    _broadcast_only_unequal_shapes(interpreter.TritonSemantic)
    # It redoes integer arithmetic in 64 bits, for an assertion that it ignores unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once(interpreter):
    """It patches triton.language again at every call of a device function."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        library = function.__module__ if function.__module__.startswith("triton.") else "ours"
        if library not in patched:
            patched.add(library)
            return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remember_types(interpreter, core):
    """It builds and checks every value's type and shape anew, which takes longer than the arithmetic."""
    to_numpy, found = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda own: (
        found[own.name] if own.name in found else found.setdefault(own.name, to_numpy(own))
    )
    build_block, build_tensor, blocks = core.block_type.__init__, core.tensor.__init__, {}

    def block_type(self, element, shape):
        key = element.name, *[getattr(extent, "value", extent) for extent in shape]
        if key not in blocks:
            build_block(self, element, shape)
            blocks[key] = vars(self) | {"extents": key[1:]}
        self.__dict__ = blocks[key]

    def tensor(self, handle, type):
        if (known := vars(type).get("of_tensor")) is None:
            build_tensor(self, None, type)
            known = vars(type)["of_tensor"] = dict(vars(self))
        vars(self).update(known, handle=handle)

    core.block_type.__init__, core.tensor.__init__ = block_type, tensor


def _broadcast_only_unequal_shapes(semantic):
    """It is slow to find that two shapes are the same."""
    broadcast = semantic.broadcast_impl_value

    def broadcast_unequal(self, a, b):
        same = vars(a.type).get("extents") == vars(b.type).get("extents")
        return (a, b) if same else broadcast(self, a, b)

    semantic.broadcast_impl_value = broadcast_unequal
