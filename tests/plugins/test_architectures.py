"""Each architecture is converted, loaded in transformers and in qgen, saved, and loaded again."""

import copy

import pytest

import qgen
import qgen.plugins.transformers
from tests.plugins.tiny import ARCHITECTURES, build, decoded, error, logits, quantized
from tests.support import assert_same_bytes

pytestmark = pytest.mark.filterwarnings("error:.*runs unquantized")
ROUNDING = 1e-4
"""The same fp32 products, summed in another order."""


def loaded_whole(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def assert_alike(model, other):
    """Copies run, since the CPU's sums depend on how a mapped file aligns a weight."""
    ours, theirs = model.state_dict(), other.state_dict()
    assert quantized(model) == quantized(other) != set() and ours.keys() == theirs.keys()
    for name, x in ours.items():
        assert_same_bytes(x, theirs[name], name)
    assert_same_bytes(logits(copy.deepcopy(model)), logits(copy.deepcopy(other)))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_converted_model_loads_saves_and_loads_again(name, tmp_path):
    source = build(name)
    kind, folder = type(source), tmp_path / "converted"
    source.save_pretrained(tmp_path / "source")
    qgen.checkpoints.convert(tmp_path / "source", folder, "nvfp4", format="qgen")
    wanted = logits(decoded(kind, folder, tmp_path / "decoded"))
    assert error(logits(source), wanted) > 10 * ROUNDING

    ours = qgen.load_model(folder)
    assert type(ours) is kind and error(logits(ours), wanted) < ROUNDING
    assert not [name for name, x in ours.named_parameters() if x.ndim == 3 and "experts" in name]
    ours.save_pretrained(saved := tmp_path / "saved")
    for other in (loaded_whole(kind, folder), qgen.load_model(saved), loaded_whole(kind, saved)):
        assert_alike(other, ours)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_quantizing_while_loading_is_quantizing_afterwards(name, tmp_path):
    model, schemes = build(name), ("int8_token", "int8_token")
    model.save_pretrained(tmp_path / "source")
    loaded = loaded_whole(type(model), tmp_path / "source", quantization_config=qgen.QgenConfig(*schemes))
    assert_alike(loaded, qgen.quantize_model(model, *schemes))
    for each, folder in ((loaded, tmp_path / "loaded"), (model, tmp_path / "swapped")):
        each.save_pretrained(folder, max_shard_size="20KB")
        assert_alike(loaded_whole(type(model), folder), model)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_default_format_loads_in_qgen(name, tmp_path):
    source = build(name)
    source.save_pretrained(tmp_path / "source")
    unreadable = name.startswith(("GptOss", "GraniteMoe", "NomicBert"))  # by transformers, so refused
    format = "qgen" if unreadable else "auto"
    qgen.checkpoints.convert(tmp_path / "source", tmp_path / "converted", "int8_token", format=format)
    model = qgen.load_model(tmp_path / "converted")
    assert quantized(model) and error(logits(model), logits(source)) < 0.05  # INT8 gives about 0.02
