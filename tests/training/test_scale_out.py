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
import torch
import transformers
from pyarrow import parquet
from sentence_transformers import SentenceTransformer

from anyshape.cli.export import run_export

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
    words, folder = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "blue"], tmp_path / "model"
    config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(folder)
    (original := SentenceTransformer(str(folder), local_files_only=True)).save(str(folder), create_model_card=False)
    run_export(str(folder), tmp_path / "encoder.anyshape")
    lines = [" ".join(words[i] for i in torch.randint(5, 8, (n,))) for n in range(1, 100)]
    (tmp_path / "lines.txt").write_text("\n".join(lines))

    files = (tmp_path / name for name in ("encoder.anyshape", "lines.txt", "embeddings"))
    printed = run_example("embed_with_ray.py", *files)
    assert set(re.findall(r"runs on (\d+) threads", printed)) == {"1"}
    rows = parquet.read_table(tmp_path / "embeddings").to_pylist()
    assert sorted(row["text"] for row in rows) == sorted(lines)
    expected = original.encode([row["text"] for row in rows])
    np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-5)
