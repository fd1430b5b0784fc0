"""Triton's interpreter, set up to run the kernels at a bearable speed."""

import os


def install():
    """It patches triton.language again at every call of a device function, which is most of its time."""
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        from triton.runtime import interpreter
    except ImportError:
        return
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
