"""Reading, writing and converting checkpoints."""

from qgen.checkpoints.checkpoint import Checkpoint
from qgen.checkpoints.conversion import Converted, convert
from qgen.checkpoints.errors import CheckpointError
from qgen.checkpoints.read import load
from qgen.checkpoints.write import save
from qgen.nn.holder import Activations

__all__ = ["Activations", "Checkpoint", "CheckpointError", "Converted", "convert", "load", "save"]
