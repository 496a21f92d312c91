"""Tiny random models with a real tokenizer, each beside its quantized copy."""

import functools
import random

import pytest
import tokenizers
import torch
import transformers as T
from quantd import Client
from quantd.transformers import quantize

WORDS = [f"w{number}" for number in range(90)] + ["café", "user", "assistant"]
SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = {**SIZES, "vocab_size": 100, "max_position_embeddings": 64, "initializer_range": 0.1}
MODELS = {
    "causal": lambda: T.LlamaForCausalLM(T.LlamaConfig(**TEXT)),
    "masked": lambda: T.BertForMaskedLM(T.BertConfig(**TEXT)),
    "classifier": lambda: T.BertForSequenceClassification(T.BertConfig(**TEXT, num_labels=5)),
    "scorer": lambda: T.BertForSequenceClassification(T.BertConfig(**TEXT, num_labels=1)),
    "encoder": lambda: T.BertModel(T.BertConfig(**TEXT)),
    "seq2seq": lambda: T.T5ForConditionalGeneration(
        T.T5Config(vocab_size=100, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4, decoder_start_token_id=0)
    ),
    "vision": lambda: T.ViTForImageClassification(T.ViTConfig(**SIZES, image_size=16, patch_size=8, num_labels=5)),
}


@pytest.fixture(scope="session")
def tokenizer():
    """It has a token for each word, and puts a special one at each end."""
    vocabulary = {word: number for number, word in enumerate([*SPECIAL.values(), *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 1), ("</s>", 2)])
    template = "{% for message in messages %}{{ message.role }} {{ message.content + ' </s> ' }}{% endfor %}"
    return T.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **SPECIAL)


@pytest.fixture(scope="session")
def texts():
    """Twelve texts of different lengths."""
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=10 + 2 * number)) for number in range(12)]


@pytest.fixture(scope="session")
def folders(quantd, tokenizer, tmp_path_factory):
    """Gives the float folder and the W8A16 folder of one of MODELS. Tests must not change them."""

    @functools.cache
    def make(kind):
        source = tmp_path_factory.mktemp(kind) / "float"
        torch.manual_seed(0)
        MODELS[kind]().save_pretrained(source)
        if kind != "vision":
            tokenizer.save_pretrained(source)
        quantize(source, source.with_name("int8"), "W8A16", client=Client(quantd.url), check=False, progress=False)
        return source, source.with_name("int8")

    return make
