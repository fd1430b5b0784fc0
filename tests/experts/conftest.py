"""The backends that run any expert layer."""

from tests.fixtures import backends

backend = backends("torch", "triton", "cpu")
