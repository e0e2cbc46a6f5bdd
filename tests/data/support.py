"""Small tokenizers and data for the tests of this folder."""

import json
import os
import random
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from relora.data.checks import check_data_options
from relora.data.files.sources import open_sources, read_sources
from relora.data.options import DataOptions
from relora.data.prepare import prepare_data

WORDS = ["the", "quick", "café", "naïve", "river", "stone", "null", "NA", "sings", "42", "it's"]


def sentence(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def documents(count, seed=0):
    rng = random.Random(seed)
    return [{"text": f"{index} {sentence(rng, rng.randint(1, 20))}"} for index in range(count)]


def pairs(count, seed=0):
    rng = random.Random(seed)
    return [
        {
            "prompt": f"{i} {sentence(rng, rng.randint(1, 6))}",
            "completion": sentence(rng, i % 9 + 1),
        }
        for i in range(count)
    ]


def make_tokenizer(around="$A", chat_template=None, vocab_size=330):
    """A byte-level BPE with pad = EOS, which adds the special tokens in `around` to a text."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<s>", "</s>", "<|start|>", "<|end|>"],
        initial_alphabet=sorted(pre_tokenizers.ByteLevel.alphabet()),
        show_progress=False,
    )
    bpe.train_from_iterator([" ".join(WORDS), "User Assistant\n\n\n    x"], trainer)
    bpe.post_processor = processors.TemplateProcessing(
        single=around, special_tokens=[("<s>", 0), ("</s>", 1), ("<|start|>", 2)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=chat_template,
    )


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def read(*names, split="train", **flags):
    options = DataOptions(dataset=list(map(str, names)), **flags)
    check_data_options(options)
    sources = open_sources(options.dataset, options, split)
    return [record for _, record in read_sources(sources, mix=False)]


def prepare(path, tokenizer, sequences_needed=None, trained=None, **flags):
    options = DataOptions(**{"dataset": [str(path)], "max_length": 64, **flags})
    check_data_options(options)
    return prepare_data(
        options, tokenizer, len(tokenizer), sequences_needed, trained_before=trained
    )


def aside():
    """Evaluation data that repeats no test's records, and that any column flag can read."""
    path = Path(os.environ["RELORA_CACHE"], "aside.jsonl")
    return str(path if path.exists() else write_jsonl(path, ["set aside"]))


def prepare_whole(path, tokenizer, **flags):
    """With nothing held out, so that `train` has every sequence in order."""
    return prepare(path, tokenizer, eval_dataset=[aside()], **flags)


def token_lists(sequences):
    return [sequence.input_ids.tolist() for sequence in sequences]


def trained_texts(sequence, tokenizer):
    runs = groupby(sequence.labels.tolist(), key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]
