"""The quant_method "qgen" in transformers' `from_pretrained` and `save_pretrained`."""

from qgen.extras import extra

extra("transformers", "models")

from qgen.plugins.transformers.config import QgenConfig  # noqa: E402
from qgen.plugins.transformers.loading import from_checkpoint, load_into  # noqa: E402
from qgen.plugins.transformers.quantizer import QgenQuantizer, attach  # noqa: E402

__all__ = ["QgenConfig", "QgenQuantizer", "attach", "from_checkpoint", "load_into"]
