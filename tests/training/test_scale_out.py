"""The two examples that run on several processes. Both stay on this machine's loopback interface."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
from pyarrow import parquet

import anyshape

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments):
    environment = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_ranks_with_their_own_lengths_end_with_the_weights_of_one_eager_process(tmp_path):
    steps, example = 6, SimpleNamespace(**runpy.run_path(EXAMPLES / "train_distributed.py"))
    printed = run_example("train_distributed.py", "--steps", steps, "--output", tmp_path)
    assert re.findall(r"programs: (\d+), uncompiled calls: (\d+)", printed) == [("1", "0")] * 2
    model, optimiser = example.new_model()
    for step in range(steps):
        first, second = (example.batch_of(step, rank) for rank in range(2))
        assert first.shape != second.shape
        ((model(first) + model(second)) / 2).backward()
        optimiser.step()
        optimiser.zero_grad()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"rank{rank}.pt"), model.state_dict())


@pytest.mark.slow
def test_a_saved_program_runs_in_ray_workers_on_the_cpus_that_they_were_given(tmp_path):
    words, table = ["[PAD]", "red", "green", "blue"], torch.randn(4, 5)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[PAD]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    encoder = anyshape.compile(
        lambda input_ids, attention_mask, token_type_ids: SimpleNamespace(last_hidden_state=table[input_ids].tanh())
    )
    encoder(*torch.ones(3, 2, 7, dtype=torch.int64).clone().unbind())
    anyshape.save(encoder, tmp_path / "encoder.anyshape")
    lines = {" ".join(words[i] for i in ids): ids for ids in (torch.randint(1, 4, (n,)) for n in range(1, 100))}
    (tmp_path / "lines.txt").write_text("\n".join(lines))

    files = (tmp_path / name for name in ("encoder.anyshape", "lines.txt", "embeddings"))
    printed = run_example("embed_with_ray.py", *files, "--tokenizer", tmp_path / "tokenizer.json")
    assert set(re.findall(r"runs on (\d+) threads", printed)) == {"1"}
    rows = parquet.read_table(tmp_path / "embeddings").to_pylist()
    assert sorted(row["text"] for row in rows) == sorted(lines)
    for row in rows:
        expected = torch.nn.functional.normalize(table[lines[row["text"]]].tanh().sum(0), dim=0)
        np.testing.assert_allclose(row["embedding"], expected, atol=1e-5)
