"""Tiny Hugging Face folders of each family, with tokenizers that are trained on the spot."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import (
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

WIDTH, POSITIONS = 16, 40
FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta", "mpnet")
TEXT = "Ada Bo Cy likes hates old tea rain maps cannot fine naive a-b 1 2, too."
PEERS = Path(sys.prefix) / "peers"


def tokenizer_of(family):
    is_bert = family in ("bert", "distilbert")
    special = ["[PAD]", "[CLS]", "[SEP]", "[UNK]"] if is_bert else ["<s>", "<pad>", "</s>", "<unk>"]
    pad, start, end, unknown = special if is_bert else (special[i] for i in (1, 0, 2, 3))
    options = {"special_tokens": special, "show_progress": False}
    if family == "roberta":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=310, initial_alphabet=alphabet, **options)
        tokenizer.train_from_iterator([TEXT, f" {TEXT}"], trainer)
    elif family == "xlm-roberta":
        pieces = {*TEXT.replace(" ", "▁"), *(f"▁{word[:3]}" for word in TEXT.split())}
        tokenizer = Tokenizer(models.Unigram([(x, -1.0) for x in special + sorted(pieces)], 3))
        tokenizer.add_special_tokens(special)
        tokenizer.normalizer = normalizers.NFKC()
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    else:
        letters = sorted(set(TEXT.lower() + "[]<>"))
        pieces = [*special, *letters, *(f"##{x}" for x in letters), "cannot", "tea", "lik", "##es"]
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
        tokenizer.add_special_tokens(special)
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    ends = [(piece, tokenizer.token_to_id(piece)) for piece in (start, end)]
    tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A {end}", None, ends)
    tokenizer.enable_truncation(8)  # Published tokenizers come with such a setting.
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, unk_token=unknown, model_max_length=POSITIONS
    )


def write_model(family, folder, seed=0, **changes):
    tokenizer = tokenizer_of(family)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 32
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        max_position_embeddings=POSITIONS,
        pad_token_id=tokenizer.pad_token_id,
        initializer_range=0.2,
        **sizes | changes,
    )
    torch.manual_seed(seed)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def import_peer(name):
    """Import a package from the folder into which `make test` installs it."""
    if not (PEERS / name.partition(".")[0]).is_dir():
        pytest.skip(f"{name} is not installed")
    sys.path.append(str(PEERS))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(PEERS))
