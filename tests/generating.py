"""Small models that generate, their files, and comparisons with transformers' own `generate`."""

import pickle
import re

import numpy as np
import torch
import transformers
from small_models import _SPARED, VOCABULARY, _shrunk

from anyshape.archive import write_container
from anyshape.frontends.torch.interop.generation import export_generation

WITHOUT_TORCH = """
    import functools, pickle, sys
    sys.modules["torch"] = sys.modules["transformers"] = None
    from anyshape import load
    from anyshape.tasks.generation import TokenGenerator

    if sys.argv[3] == "False":  # As in conftest.py, the IR is the same, and LLVM takes a fraction of the time.
        from anyshape.backends.llvm import toolchain

        toolchain._new_machine = lambda target, _=None, new=toolchain._new_machine: new(target, False)
        toolchain._machine = functools.cache(toolchain._new_machine)
    generator = TokenGenerator(load(sys.argv[1]))
    with open(sys.argv[2], "rb") as file:
        print([generator.generate(**call).tolist() for call in pickle.load(file)])
"""


def small_model(model_type):
    """Its weights are large enough for each token to depend on all before it."""
    errors = []
    for spared in _SPARED:
        try:
            torch.manual_seed(0)
            config = _shrunk(transformers.AutoConfig.for_model(model_type), re.compile(spared), {})
            kind = (
                transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
            )
            config.is_decoder = not config.is_encoder_decoder
            with torch.device("meta"):
                assert sum(x.numel() for x in kind.from_config(config).parameters()) < 40_000_000
            model = kind.from_config(config).eval()
            with torch.no_grad():
                for name, weight in model.named_parameters():
                    is_table = weight.ndim == 2 and len(weight) == VOCABULARY
                    is_flat = weight.ndim < 2 or is_table or "conv" in name
                    weight += torch.randn_like(weight) * (0.1 if is_flat else 0.25)
            if config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
                model.generation_config.decoder_start_token_id = 2
            model.generate(**prompt(model, 2, 4), max_new_tokens=2)
            return model
        except Exception as error:
            errors.append(error)
    raise errors[0]


def prompt(model, rows, length, padding=0):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, slice(length - padding, None) if model.config.is_encoder_decoder else slice(padding)] = 0
    return {"input_ids": torch.randint(4, 60, (rows, length)) * mask + 1 - mask, "attention_mask": mask}


def exported(model, path, call=None):
    call = call or prompt(model, 2, 6, 2)
    if model.config.is_encoder_decoder:
        call = call | {"decoder_input_ids": torch.ones(len(call[model.main_input_name]), 3, dtype=torch.long)}
    write_container(path, export_generation(model, [call | {"use_cache": False}]))
    return path


def as_arrays(call):
    return {name: x.numpy() if isinstance(x, torch.Tensor) else x for name, x in call.items()}


def assert_alike(generator, model, **call):
    expected = model.generate(**call)
    actual = generator.generate(**as_arrays(call))
    assert (type(actual), actual.dtype, actual.tolist()) == (np.ndarray, np.int64, expected.tolist())
    return expected


def assert_alike_without_torch(run_python, path, model, calls, is_optimised=True):
    path.with_suffix(".calls").write_bytes(pickle.dumps(list(map(as_arrays, calls))))
    expected = [model.generate(**call).tolist() for call in calls]
    assert run_python(WITHOUT_TORCH, path, path.with_suffix(".calls"), is_optimised, threads=1) == str(expected)
