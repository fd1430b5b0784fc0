"""Print a hash of each built-in kernel's machine code, over a grid of calls on sm90. It needs no GPU.

Compare the output before and after a change that should leave the kernels alone. The second hash ignores
where a kernel's arguments lie. Words on the command line keep only the calls whose labels hold one of them.
"""

import hashlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton

import qgen
from qgen.runtime.ops import launchers

ARCH = "sm90"
SAMPLE = ("fp8_group128", "fp8_token", "fp8_tensor", "int4_group128_asym", "nvfp4", "gguf_q4_k")
PAIRS = (
    ("fp8_group128", "fp8_block128"),
    ("int8_token", "int8_token"),
    (None, "int4_group128_asym"),
    (None, "nvfp4"),
    (None, "gguf_q4_k"),
    ("mxfp8", "mxfp4"),
)


def plain(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def stored(scheme: str | None, *shape: int) -> torch.Tensor | qgen.QuantizedTensor:
    return qgen.empty(scheme, shape, device="meta", arch=ARCH) if scheme else plain(*shape)


def calls() -> Iterator[tuple[str, Callable[..., object]]]:
    x, slots = plain(256, 4096), plain(256, dtype=torch.int64)
    for name in qgen.schemes():
        variant = qgen.scheme(name).on(ARCH)
        if variant.quantizer:
            given = {each.name: 1.0 for each in variant.inputs if each.default is None}
            yield f"quantize {name}", partial(qgen.quantize, x, name, **given)
        yield f"dequantize {name}", partial(qgen.dequantize, stored(name, 256, 4096), torch.bfloat16)
    for name in SAMPLE:
        yield f"ragged {name}", partial(qgen.quantize, plain(3, 77, 301, dtype=torch.float32), name)
        yield f"masked {name}", partial(qgen.quantize, plain(256, 8, 512), name, valid_rows=slots)
        yield f"requantize {name}", partial(qgen.requantize, stored("mxfp8", 256, 4096), name)
        yield f"norm {name}", partial(qgen.rms_norm_quantize, x, plain(4096), name)
        yield f"gated {name}", partial(qgen.gated_quantize, x, name)
    for name in ("fp8_token", "nvfp4"):
        cache, heads, table = stored(name, 4, 16, 8, 128), plain(256, 8, 128), plain(2, 2, dtype=torch.int32)
        yield f"store {name}", partial(qgen.kv.store, heads, heads, cache, cache, slots)
        yield f"gather {name}", partial(qgen.kv.gather, cache, cache, table, table[0])
    for a, b in PAIRS:
        yield (
            f"matmul {a} {b}",
            partial(qgen.matmul, stored(a, 256, 4096), stored(b, 1024, 4096), plain(1024)),
        )
    for a, b in PAIRS[0], PAIRS[2]:
        weights = stored(b, 8, 512, 4096), stored(b, 8, 4096, 256)
        routes = plain(256, 2, dtype=torch.float32), plain(256, 2, dtype=torch.int32)
        yield f"moe {a} {b}", partial(qgen.moe, x, *weights, *routes, input_scheme=a)


def hashes(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        tool = triton.knobs.nvidia.nvdisasm.path
        listing = subprocess.run([tool, "-c", file.name], capture_output=True, text=True, check=True).stdout
    code = "\n".join(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", re.sub(r"`\(.*?\)", "", listing)))
    anywhere = re.sub(r"c\[0x0\]\[.*?\]", "argument", code)
    return " ".join(hashlib.sha256(text.encode()).hexdigest()[:10] for text in (code, anywhere))


def binaries(call: Callable[..., object], backend: str) -> list[bytes]:
    with launchers.dry_run() as noted:
        call(backend=backend, arch=ARCH)
    return [program.compile() for each in noted for program in each.programs()]


def main(words: list[str]) -> None:
    for label, call in calls():
        for backend in ("cuda", "triton"):
            if words and not any(word in f"{label} {backend}" for word in words):
                continue
            try:
                found = sorted({hashes(binary) for binary in binaries(call, backend)})
            except ValueError:
                found = ["unsupported"]
            print("\n".join(f"{label} {backend}: {each}" for each in found), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
