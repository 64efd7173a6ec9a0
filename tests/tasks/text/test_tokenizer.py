"""A file's tokenizer, chat template and streamed text, against transformers."""

import random
from datetime import datetime

import pytest
import transformers
from support import raises_saying

import anyshape
from anyshape.frontends.torch.interop.tokenizer import tokenizer_attachments
from anyshape.tasks.text.streaming import StopStrings, text_pieces, until_stop_string
from anyshape.tasks.text.tokenizer import Tokenizer

FRAGMENTS = [" the", " fox", " .", " ?", " '", " s", " n", " 's", "t", "a", " ", "é", "你好", "🙂", "</s>", "\n"]
KINDS = [("bytes", False), ("pieces", False), ("pieces", True), ("words", False), ("words", True)]
MESSAGES = [{"role": "user", "content": 'é <b> "x"', "name": None}, {"role": "assistant", "content": "b"}]
TOOLS = [{"type": "function", "function": {"name": "größe<", "parameters": {"z": 1, "a": [True, None]}}}]


def both(tiny, kind, **options):
    theirs = tiny.tokenizer(kind, **options)
    return Tokenizer(tokenizer_attachments(theirs, FRAGMENTS)), theirs


def random_tokens(theirs, chance):
    return theirs("".join(chance.choices(FRAGMENTS, k=chance.randint(1, 12))))["input_ids"]


@pytest.mark.parametrize(("kind", "cleans_up"), KINDS)
def test_the_pieces_add_up_to_the_decoded_text_and_split_no_character(tiny, kind, cleans_up):
    (ours, theirs), chance = both(tiny, kind, clean_up_tokenization_spaces=cleans_up), random.Random(0)
    assert ours.settings.clean_up_spaces == cleans_up
    for _ in range(300):
        tokens = random_tokens(theirs, chance)
        pieces = list(text_pieces(ours, tokens))
        assert "".join(pieces) == ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)
        assert all(piece and "\ufffd" not in piece for piece in pieces)
        assert ours.decode(tokens, skip_special_tokens=False) == theirs.decode(tokens)


def test_bytes_that_are_no_text_come_out_as_the_tokenizer_gives_them(tiny):
    (ours, theirs), chance = both(tiny, "bytes"), random.Random(0)
    for _ in range(500):
        tokens = chance.choices(range(len(theirs) + 3), k=chance.randint(0, 9))
        assert "".join(text_pieces(ours, tokens)) == theirs.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["bytes", "pieces", "words"])
def test_a_continuation_joins_its_prompt_and_each_piece_comes_with_its_token(tiny, kind):
    ours, theirs = both(tiny, kind)
    for prompt in "the fox", "the 你好":
        whole, count = theirs(f"{prompt} a fox", add_special_tokens=False)["input_ids"], len(theirs.tokenize(prompt))
        pieces = text_pieces(ours, rest := iter(whole[count:]), whole[:count])
        assert theirs.decode(whole[:count]) + (first := next(pieces)) == theirs.decode(whole[: count + 1])
        assert first.startswith(" ") and list(rest) == whole[count + 1 :]


def test_no_part_of_a_stop_string_is_given_and_nothing_else_is_held_back():
    chance = random.Random(0)
    for _ in range(1000):
        pieces, stops = (["".join(chance.choices("abc", k=chance.randint(1, 3))) for _ in range(n)] for n in (6, 2))
        seen = next((text for n in range(7) if any(x in (text := "".join(pieces[:n])) for x in stops)), None)
        expected = "".join(pieces) if seen is None else seen[: min(seen.find(x) for x in stops if x in seen)]
        assert "".join(until_stop_string(pieces, stops)) == expected
    assert list(until_stop_string(["a E", "x", "EN", "D b"], ["END"])) == ["a ", "Ex"]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_row_stops_at_the_token_that_completes_a_stop_string(tiny, kind):
    (ours, theirs), chance, stopped = both(tiny, kind), random.Random(0), 0
    for _ in range(200):
        prompt, stop = theirs("q the")["input_ids"], "".join(chance.choices(FRAGMENTS, k=chance.randint(1, 2)))
        tokens, stop = random_tokens(theirs, chance), chance.choice([stop, stop, "e "])
        stops = StopStrings(ours, [stop], [prompt])
        counts = [theirs.decode(prompt + tokens[:n]).count(stop) for n in range(len(tokens) + 1)]
        expected = next((n for n, count in enumerate(counts) if count > counts[0]), None)
        assert next((n for n in range(1, len(tokens) + 1) if stops(0, tokens[:n])), None) == expected, (stop, tokens)
        stopped += expected is not None
    assert stopped > 40


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}{% for m in messages %}\n {% if m.name is defined %}!{% endif %}\n{{ m|tojson }}{% endfor %}",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ messages[1].content }}{% endgeneration %}{{ x }}",
        "{{ tools | tojson(indent=2) }}{{ documents is none }}{{ add_generation_prompt }}{{ think }}{{ absent }}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}",
        {"default": "plain", "tool_use": "{{ tools[0].function.name }}"},
    ],
)
def test_a_chat_template_gives_the_tokens_of_transformers(tiny, template):
    ours, theirs = both(tiny, "bytes", chat_template=template)
    for variables in {}, {"tools": TOOLS, "think": False}:
        expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, **variables)["input_ids"]
        assert ours.encode_chats([MESSAGES], variables)["input_ids"].tolist() == [expected]


def test_a_chat_template_knows_the_date(tiny):
    ours, before = both(tiny, "bytes", chat_template="{{ strftime_now('%Y') }}")[0], datetime.now().year
    assert before <= int(ours.decode(ours.encode_chats([MESSAGES], {})["input_ids"][0].tolist())) <= datetime.now().year


@pytest.mark.parametrize(
    ("template", "messages", "error", "cause"),
    [
        (None, MESSAGES, anyshape.ArgumentError, "has no chat template"),
        ("a", [MESSAGES[0], "b"], anyshape.ArgumentError, r"messages\[1\] must be a dict with a role"),
        ("{{ raise_exception('roles must alternate') }}", MESSAGES, anyshape.ArgumentError, "roles must alternate"),
        ("{% if %}", MESSAGES, anyshape.ArchiveError, "chat template cannot be read"),
        ("{{ messages.__class__.__name__ }}", MESSAGES, anyshape.ArchiveError, "sandbox"),
        ("{{ messages.append(1) }}", MESSAGES, anyshape.ArchiveError, "sandbox"),
    ],
)
def test_a_chat_template_fails_clearly(tiny, template, messages, error, cause):
    with raises_saying(error, cause):
        both(tiny, "bytes", chat_template=template)[0].encode_chats([messages], {})


def test_a_tokenizer_whose_python_matters_is_refused(tiny):
    with raises_saying(anyshape.UnsupportedError, "ByT5Tokenizer is written in Python"):
        tokenizer_attachments(transformers.ByT5Tokenizer(), FRAGMENTS)
    plain = (theirs := tiny.tokenizer("bytes"))._encode_plus
    theirs._encode_plus = lambda text, **options: plain(text.upper(), **options)
    with raises_saying(anyshape.UnsupportedError, "changes the tokens of ' the'"):
        tokenizer_attachments(theirs, FRAGMENTS)
