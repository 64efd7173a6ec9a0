"""Fine-tuning transformers' models, beside eager PyTorch. The pretrained ones are left to the sweep."""

import copy

import pytest
import torch
import transformers
from training.comparing import relative_error, saved_bytes

import anyshape
from anyshape.training.joint_graph import programs_of

NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def tiny_bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=200, **sizes, **NO_DROPOUT))


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return transformers.AutoModelForSequenceClassification.from_pretrained(name, **NO_DROPOUT)


def distilgpt2():
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False, **no_dropout)


def checkpointed_distilgpt2():
    model = distilgpt2()
    model.gradient_checkpointing_enable()
    return model


def slow(*loaders):
    return [pytest.param(load, marks=pytest.mark.slow) for load in loaders]


def padded_batch(model, lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(100, 200, mask.shape, generator=torch.Generator().manual_seed(sum(lengths))) * mask
    labels = ids.masked_fill(mask == 0, -100) if model.can_generate() else ids[:, 0] % 2
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize("load", slow(minilm, distilgpt2, checkpointed_distilgpt2))
def test_gradients_match_at_several_shapes_and_less_is_saved(load):
    model = load().train()
    fast = anyshape.compile(model)
    for lengths in [9, 4, 7], [2], [33, 64], [5] * 8:
        batch = padded_batch(model, lengths)
        found = [torch.autograd.grad(one(**batch).loss, list(model.parameters())) for one in (fast, model)]
        assert relative_error(*found) < 1e-3
    assert (len(fast.programs), fast.eager_calls, fast.fallbacks) == (1, 0, [])
    assert saved_bytes(fast, **batch) <= saved_bytes(model, **batch)


@pytest.mark.parametrize("load", slow(tiny_bert, minilm, distilgpt2))
def test_thirty_steps_follow_eagers_losses(load):
    model, curves = load().train(), []
    fast = anyshape.compile(copy.deepcopy(model))
    for one in fast, model:
        optimiser, losses = torch.optim.AdamW(one.parameters(), 2e-5, fused=True), []
        for step in range(30):
            losses.append(one(**padded_batch(one, [3 + step, *range(2, 2 + step % 4)])).loss)
            losses[-1].backward()
            optimiser.step()
            optimiser.zero_grad()
        curves.append(torch.stack(losses))
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
    (program,) = fast.programs
    assert (len(programs_of(program)), fast.eager_calls) == (2, 0)


@pytest.mark.parametrize("load", [tiny_bert, *slow(minilm, distilgpt2)])
def test_the_trainer_follows_eagers_losses(load, tmp_path):
    model, curves = load(), []
    fast = anyshape.compile(copy.deepcopy(model))
    options = transformers.TrainingArguments(
        tmp_path, max_steps=30, per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=1,
        learning_rate=1e-2 if load is tiny_bert else 2e-5, remove_unused_columns=False, use_cpu=True,
        save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    for one in fast, model:
        trainer = transformers.Trainer(one, options, lambda rows: padded_batch(model, rows), list(range(2, 25)))
        trainer.train()
        curves.append(torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))
    assert len(curves[0]) == 30
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
    assert (len(fast.programs), fast.eager_calls) == (1, 0)
