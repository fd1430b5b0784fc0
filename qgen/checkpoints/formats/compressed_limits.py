"""What transformers can load from compressed-tensors, beyond the weights of plain linear layers.

It decodes a tensor that it must stack, split or permute with code of its own, which knows few forms. Given
another, it fails or leaves out a scale.
"""

from collections.abc import Container, Mapping

from qgen.checkpoints.formats.write_compressed import Form
from qgen.checkpoints.structure import Role
from qgen.dsl.ir.levels import ROW, TENSOR


def obstacle(roles: Mapping[str, Role], quantized: Container[str], form: Form) -> str | None:
    """Why transformers would not give the right values."""
    decodes_experts = (
        (form.kind == "fp8" and form.level in (TENSOR, ROW))
        or (form.format == "pack-quantized" and form.symmetric)
        or form.format == "mxfp4-pack-quantized"
    )
    passes_plain = form.kind != "int" and form.bits == 8
    stacks: dict[str, bool] = {}
    for name, role in roles.items():
        chosen = name in quantized
        if role.kind == "stack" and chosen:
            return f"transformers reads no quantized experts that are stored in 3-D, as {name} is"
        if role.kind == "expert" and chosen and not decodes_experts:
            return (
                f"transformers reads experts such as {name} only in FP8 by rows or by tensor, in MXFP4, "
                "or in symmetric integers other than W8A8"
            )
        if role.kind == "expert" and stacks.setdefault(role.target, chosen) != chosen:
            return f"transformers stacks {name} with other experts, so all or none of them must be quantized"
        if role.reworked and not chosen and not passes_plain:
            what = "stacks experts such as" if role.kind == "expert" else "rearranges"
            return f"transformers {what} {name} as it loads, and can do so with plain values only beside FP8"
    return None
