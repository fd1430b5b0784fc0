from tests.checkpoints.conftest import llama, text  # noqa: F401
from tests.cli.conftest import command, folder  # noqa: F401
