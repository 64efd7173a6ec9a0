"""Tiny models with real tokenizers, which are made here and exported as a user would."""

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from typer.testing import CliRunner

from anyshape.cli.main import app

CORPUS = [
    "The quick brown fox jumps over the lazy dog, doesn't it? I'm sure that it's true !",
    "How do I reset my password? Query: passage: system user assistant 0123456789 . ' QWERTYUIOPASDFGHJKLZXCVBNM",
    "Größe café 你好 привет",
]
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "<s>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>"]


def tiny_tokenizer(kind, **options):
    """`words` is cased and like BERT's, `bytes` like GPT-2's, and `pieces` like Llama 2's, with bytes as a fallback."""
    if kind == "words":
        own = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        own.pre_tokenizer, own.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece(cleanup=False)
        letters = sorted(set("".join(CORPUS)) - {" "})
        words = sorted({word for line in CORPUS for word, _ in own.pre_tokenizer.pre_tokenize_str(line)} - {*letters})
        vocabulary = [*SPECIAL, *letters, *(f"##{letter}" for letter in letters), *words]
        own.model = models.WordPiece({token: at for at, token in enumerate(vocabulary)}, unk_token="<unk>")
        pair = "<s> $A </s> $B:1 </s>:1"
        own.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, [("<s>", 1), ("</s>", 2)])
        options = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"], **options}
    elif kind == "bytes":
        own = tokenizers.Tokenizer(models.BPE())
        own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=SPECIAL, initial_alphabet=alphabet)
        own.train_from_iterator(CORPUS, trainer)
    else:
        pieces = ["▁", "▁the", "▁a", "▁fox", "▁.", *"abcdefghijklmnopqrstuvwxyz."]
        fallback = [f"<0x{byte:02X}>" for byte in range(256)]
        own = tokenizers.Tokenizer(models.Unigram([(x, -1.0) for x in SPECIAL + pieces + fallback], 3, True))
        own.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
        own.decoder = decoders.Sequence(list(steps))
    names = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own, **names, **options)


def command(*words, status=0, input=None):
    result = CliRunner().invoke(app, list(map(str, words)), input=input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


class Tiny:
    tokenizer, command, template = staticmethod(tiny_tokenizer), staticmethod(command), TEMPLATE

    @staticmethod
    def save(folder, kind, tokenizer, **options):
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        ends = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        config = kind.config_class(
            **{"vocab_size": len(tokenizer), "initializer_range": 0.3, **sizes, **ends, **options}
        )
        (model := kind(config).eval()).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return model

    @staticmethod
    def export(folder, *options):
        """Returns the file, and what the command printed."""
        path = folder.with_suffix(".anyshape")
        return path, command("export", folder, "-o", path, *options).output


@pytest.fixture(scope="session")
def tiny():
    return Tiny
