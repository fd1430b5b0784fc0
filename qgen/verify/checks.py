"""Every check of a scheme, gathered into a report."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from qgen.compiler.named import Named
from qgen.runtime.core.archs import TARGETS, arch_of, features
from qgen.runtime.core.scheme import Scheme
from qgen.runtime.jit import backends as known_backends
from qgen.runtime.jit.backends import BACKENDS
from qgen.verify import compiling
from qgen.verify.agreement import Agreement
from qgen.verify.findings import Finding, Report
from qgen.verify.soundness import Soundness

Status = Callable[[str], None]


def verify(
    name: str,
    spec: str | os.PathLike[str] | None = None,
    *,
    backends: Iterable[str] | None = None,
    archs: Iterable[str] = TARGETS,
    device: torch.device | None = None,
    status: Status = lambda text: None,
) -> Report:
    """Try a scheme on the inputs that break quantizers.

    Args:
        name: a scheme of `spec`, or else a built-in; with arguments if it takes any.
        backends: those to compare with the reference; by default all that can run on `device`.
        archs: the architectures to compile for.
        device: by default a GPU, if there is one.
        status: is told of each step as it starts.
    """
    named = Named(name, None if spec is None else os.fspath(spec))
    scheme = named.scheme()
    device = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    report = Report(scheme.name)
    for backend in BACKENDS if backends is None else dict.fromkeys(backends):
        if backends is not None:
            known_backends.check(backend, device)
        if reason := BACKENDS[backend].unavailable(device):
            report.untried[f"running {backend}"] = reason
        else:
            report.ran.append(backend)

    status("edge cases")
    for variant, branch in zip(scheme.variants, named.lowered().branches, strict=True):
        _add(report, Soundness(variant, branch, named.file).findings(), ", ".join(variant.archs))
    for backend in report.ran:
        for arch in _archs_to_run(scheme, device) if (backend, device.type) != ("torch", "cpu") else ():
            status(f"{backend} as on {arch}" if arch else backend)
            _add(report, filter(None, [Agreement(scheme, backend, device, arch).finding()]), arch)
    _compile(report, named, compiling.targets(archs), status)
    return report


def _add(report: Report, findings: Iterable[Finding], where: str | None) -> None:
    """What a branch has in common with the default is said once."""
    for finding in findings:
        if finding not in report.findings:
            message = f"on {where}, {finding.message}" if where else finding.message
            report.findings.append(replace(finding, message=message))


def _archs_to_run(scheme: Scheme, device: torch.device) -> Iterator[str | None]:
    """The device's own, then one for each other branch, and sm80 for its software casts."""
    own = arch_of(device)
    yield None
    for variant in scheme.variants:
        spare = (arch for arch in TARGETS if scheme.on(arch) is variant)
        if variant is not scheme.on(own) and (arch := next(spare, next(iter(variant.archs), None))):
            yield arch
    if features(own).fp8_casts and scheme.on("sm80") is scheme.on(own):
        yield "sm80"


def _compile(report: Report, named: Named, targets: Sequence[compiling.Target], status: Status) -> None:
    tasks = []
    for target in targets:
        if reason := compiling.cannot_compile(target.backend):
            report.untried[f"compiling with {target.backend}"] = reason
        else:
            tasks.append((named, target))
    failed: dict[str, list[compiling.Target]] = {}
    status("compiling")
    for (_, target), failure in zip(tasks, compiling.failures(tasks), strict=True):
        status(f"compiled with {target}")
        (failed.setdefault(failure, []) if failure else report.compiled).append(target)
    for failure, where in failed.items():
        report.findings.append(
            Finding(True, "compiling", f"it does not compile with {compiling.listed(where)}: {failure}")
        )
