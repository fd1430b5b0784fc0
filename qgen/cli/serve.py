"""Run `vllm serve` with the flags that these schemes need. Every other flag goes to vLLM as it is."""

import argparse
import importlib.util
import json
import os
import shlex
import sys

from qgen.cli.output import say
from qgen.compiler.named import one_scheme


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.add_argument("model", help="a folder or a name on the hub, plain or from qgen convert")
    parser.add_argument("--scheme", help="quantize a plain model's weights as they load")
    parser.add_argument("--activations", metavar="SCHEME", help="and its layers' inputs")
    parser.add_argument("--skip", metavar="PATTERN", nargs="+", help="layers to leave plain")
    parser.add_argument("--kv", metavar="SCHEME", help="of the KV cache")
    parser.add_argument("--dry-run", action="store_true", help="print vLLM's command, and stop")
    parser.set_defaults(others=[])


def flags(args: argparse.Namespace) -> list[str]:
    if not args.scheme and (args.activations or args.skip):
        raise ValueError("--activations and --skip need --scheme")
    schemes = {"weights": args.scheme, "activations": args.activations, "kv": args.kv}
    for word in filter(None, schemes.values()):
        one_scheme(word)  # an error is clearer here than from a worker
    # vLLM keeps only the last --additional-config.
    own = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    own.add_argument("--additional-config", type=json.loads, default={})
    given, others = own.parse_known_args(args.others)
    settings = {f"qgen_{name}": each for name, each in (schemes | {"skip": args.skip}).items() if each}
    settings |= given.additional_config
    return [
        *["--quantization", "qgen"] * bool(args.scheme),
        *["--kv-cache-dtype", "qgen", "--attention-backend", "QGEN"] * bool(args.kv),
        *["--additional-config", json.dumps(settings)] * bool(settings),
        *others,
    ]


def run(args: argparse.Namespace) -> int:
    words = ["serve", args.model, *flags(args)]
    if args.dry_run:
        say(shlex.join(["vllm", *words]))
        return 0
    if importlib.util.find_spec("vllm") is None:
        raise ValueError("qgen serve needs vLLM 0.35: pip install 'qgen-kernels[vllm]'")
    os.execv(sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", *words])
