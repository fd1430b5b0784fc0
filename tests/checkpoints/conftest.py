"""A small Llama with a tokenizer. Its hidden size is no multiple of 128."""

import pytest
import torch

from tests.cli.conftest import command, folder  # noqa: F401


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    import tokenizers
    import transformers

    path = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 192, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(n): n for n in range(256)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(path)
    return path


@pytest.fixture
def text(folder):  # noqa: F811
    (path := folder / "text.txt").write_text("A scale multiplies, unless it is one that divides. " * 2)
    return str(path)
