"""Compiles transformers architectures, built small with random weights, and compares each with eager at three shapes.

python conformance/architectures.py              # All that are listed here
python conformance/architectures.py llama swin   # Any model types
"""

import argparse
import itertools
import multiprocessing
import os
import re
import sys
import traceback
import warnings
from collections import Counter
from typing import NamedTuple

import torch
import transformers
from small_models import calibrate, candidates, inputs_for

import anyshape

ARCHITECTURES = {
    "text encoders": """
        albert bert big_bird camembert canine convbert data2vec-text deberta deberta-v2 distilbert electra ernie esm
        eurobert flaubert fnet funnel layoutlm longformer luke megatron-bert mobilebert modernbert mpnet nomic_bert
        nystromformer rembert roberta roformer squeezebert xlm xlm-roberta xlnet
    """,
    "text decoders": """
        biogpt bloom codegen cohere cohere2 ctrl exaone4 falcon falcon_mamba gemma gemma2 gemma3_text
        gemma4_text glm4 gpt2 gpt_bigcode gpt_neo gpt_neox gptj granite lfm2 llama mamba mamba2 mistral mpt nemotron
        olmo olmo2 openai-gpt opt persimmon phi phi3 qwen2 qwen3 qwen3_5_text recurrent_gemma rwkv smollm3 stablelm
        starcoder2 xglm
    """,
    "encoder-decoders": "bart blenderbot led longt5 m2m_100 marian mbart mt5 pegasus prophetnet t5 t5gemma umt5",
    "mixtures of experts": """
        deepseek_v2 deepseek_v3 ernie4_5_moe glm4_moe gpt_oss granitemoe hunyuan_v1_moe jamba jetmoe llama4_text minimax
        mixtral nllb-moe olmoe phimoe qwen2_moe qwen3_moe qwen3_next switch_transformers
    """,
    "vision": """
        beit bit blip clip conditional_detr convnext convnextv2 cvt data2vec-vision deit depth_anything detr dinov2
        dinov3_vit dpt efficientnet focalnet glpn hiera ijepa levit mobilenet_v1 mobilenet_v2 mobilevit mobilevitv2
        owlvit poolformer pvt pvt_v2 regnet resnet rt_detr segformer siglip swiftformer swin swinv2 timesformer videomae
        vit vit_msn vitdet yolos
    """,
    "audio": """
        audio-spectrogram-transformer data2vec-audio encodec hubert mimi moonshine sew sew-d speech_to_text unispeech
        unispeech-sat wav2vec2 wav2vec2-bert wav2vec2-conformer wavlm whisper
    """,
}
BATCHES = (2, 1, 3)
TOLERANCE = 2e-4  # Of the norm of each result.
# What a compiled call does to hand its tensors over.
VIEWS = "permute|narrow|slice|reshape|view|_reshape_alias|expand"  # A result that is a view is made as one.
NOT_ARITHMETIC = re.compile("aten::(alias|as_strided|clone|contiguous|copy_|detach|empty.*|resolve_neg|" + VIEWS + ")")
NATIVE, WITH_PYTORCH, REFUSED, WRONG, CRASHED = "native", "right, with PyTorch", "refused", "WRONG", "CRASHED"
IN_PYTHON, NOT_BUILT = "uncompiled", "not run: eager fails"


class Outcome(NamedTuple):
    verdict: str
    detail: str


def working_model(model_type):
    """A model that eager PyTorch runs, and three calls with their results.

    One that takes only its own size of image still gets three sizes of batch.
    """
    errors = []
    for build, extents in itertools.product(candidates(model_type), [range(3), [None] * 3]):
        try:
            torch.manual_seed(0)
            model = build()
            inputs = [inputs_for(model, *shape) for shape in zip(BATCHES, extents, strict=True)]
            calibrate(model, inputs[-1])
            return model, [(one, model(**one)) for one in inputs]
        except Exception as error:
            errors.append(error)
    raise errors[0] from ExceptionGroup("every attempt failed", errors)


def tensors_in(value, path="result"):
    if isinstance(value, torch.Tensor):
        return {path: value}
    is_object = isinstance(value, transformers.Cache) or type(value).__module__ == "transformers.cache_utils"
    parts = vars(value) if is_object else dict(enumerate(value)) if isinstance(value, tuple | list) else value
    items = parts.items() if isinstance(parts, dict) else ()
    return {name: tensor for key, part in items for name, tensor in tensors_in(part, f"{path}.{key}").items()}


def difference(result, expected):
    """None if they agree."""
    got, wanted = tensors_in(result), tensors_in(expected)
    if type(result) is not type(expected) or got.keys() != wanted.keys() or not wanted:
        return f"it returns {list(got)}, and eager {list(wanted)}"
    for name, theirs in wanted.items():
        ours = got[name]
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"{name} is {ours.dtype}{list(ours.shape)}, and not {theirs.dtype}{list(theirs.shape)}"
        # Masks hold the largest floats, which would drown all else.
        ordinary = theirs.abs() < 1e30 if theirs.is_floating_point() else torch.zeros_like(theirs, dtype=torch.bool)
        if not torch.allclose(ours[~ordinary].double(), theirs[~ordinary].double(), rtol=1e-6, atol=0, equal_nan=True):
            return f"{name} differs"
        error, size = (ours - theirs)[ordinary].norm() if ordinary.any() else 0, theirs[ordinary].double().norm()
        if not error <= TOLERANCE * size:
            return f"{name} is off by {error / size:.1e} of its norm"
    return None


def aten_arithmetic(fast, inputs):
    with torch.autograd.profiler.profile() as profile:
        fast(**inputs)
    names = {event.name for event in profile.function_events}
    return sorted(name for name in names if name.startswith("aten::") and not NOT_ARITHMETIC.fullmatch(name))


@torch.no_grad()
def judge(model_type, shows_tracebacks=False):
    verdict_of_error = NOT_BUILT
    try:
        model, calls = working_model(model_type)
        fast, verdict_of_error = anyshape.compile(model), REFUSED
        with warnings.catch_warnings(record=True, action="default") as caught:
            for inputs, expected in calls:
                if fault := difference(fast(**inputs), expected):
                    return Outcome(WRONG, fault)
            by_pytorch = fast.fallbacks or aten_arithmetic(fast, inputs)
    except Exception as error:
        if shows_tracebacks:
            traceback.print_exc()
        return Outcome(verdict_of_error, f"{type(error).__name__}: {str(error).strip()[:200].partition(chr(10))[0]}")
    if fast.eager_calls:
        reasons = [text for one in caught if (text := str(one.message)).startswith("anyshape runs")]
        return Outcome(IN_PYTHON, " ".join([f"{fast.eager_calls} calls.", *reasons[:1]]))
    if by_pytorch:
        return Outcome(WITH_PYTORCH, " ".join(by_pytorch))
    return Outcome(NATIVE, f"{len(fast.programs)} programs" if fast.programs[1:] else "")


def judge_apart(*arguments):
    """In a process of its own, which a crash may take down."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(judge(*arguments)))
    process.start()
    process.join()
    return receiver.recv() if receiver.poll() else Outcome(CRASHED, f"exit status {process.exitcode}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", help="as in a configuration's `model_type`")
    parser.add_argument("--tracebacks", action="store_true", help="print where each error was raised")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce each start and stop.
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    judge("llama")  # Every child inherits the imports.
    counts = Counter()
    for model_type in options.model_types or " ".join(ARCHITECTURES.values()).split():
        outcome = judge_apart(model_type, options.tracebacks)
        counts[outcome.verdict] += 1
        print(f"{model_type:30} {outcome.verdict:20} {outcome.detail}".rstrip(), flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(bool(counts[WRONG] or counts[CRASHED]))


if __name__ == "__main__":
    sys.exit(main())
