"""`qgen serve`, as far as vLLM's command."""

import json
import shlex

from qgen.cli import main
from tests.processes import output, python


def test_it_spells_vllms_flags_and_passes_on_the_rest(capsys):
    words = shlex.split("serve m --scheme nvfp4 --port 1 --kv fp8_token --skip a b --dry-run")
    assert main([*words, "--additional-config", '{"own": 1}']) == 0
    *flags, settings, port, number = shlex.split(capsys.readouterr().out)
    assert " ".join([*flags, port, number]) == (
        "vllm serve m --quantization qgen --kv-cache-dtype qgen --attention-backend QGEN "
        "--additional-config --port 1"
    )
    ours = {"qgen_weights": "nvfp4", "qgen_kv": "fp8_token", "qgen_skip": ["a", "b"]}
    assert json.loads(settings) == ours | {"own": 1}


def test_mistakes(capsys):
    assert main(["serve", "m", "--kv", "nvfp5"]) != 0 and "nvfp5" in capsys.readouterr().err
    assert main(["serve", "m", "--skip", "a"]) != 0 and "need --scheme" in capsys.readouterr().err
    assert main(["list", "--port", "1"]) == 2 and "--port" in capsys.readouterr().err


def test_the_entry_point_imports_nothing_of_qgen():
    assert output(python("import qgen_vllm, sys; print('qgen' in sys.modules)")) == "False\n"
