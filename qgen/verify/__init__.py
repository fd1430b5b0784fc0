"""Trying a scheme on the inputs that break quantizers, on every backend present."""

from qgen.verify.checks import verify
from qgen.verify.findings import Finding, Report

__all__ = ["Finding", "Report", "verify"]
