"""Every patch that anyshape makes to PyTorch and transformers. system/patching.py defines the rows and applies them."""

from __future__ import annotations

import sys
from functools import cache, partial

from anyshape.frontends.torch.autograd import functions, gradients
from anyshape.frontends.torch.patches import control_flow, libraries, nn
from anyshape.frontends.torch.patches.libraries import answer_while_tracing
from anyshape.frontends.torch.patches.repeating import WhileRepeating, call_operator
from anyshape.frontends.torch.patches.replacing import SwapCode
from anyshape.frontends.torch.tracing.inner_gradients import traced_grad_and_value, traced_variable, traced_vjp
from anyshape.frontends.torch.tracing.sizes import TorchBool, TorchFloat, TorchInt, choose, constructor_for
from anyshape.frontends.torch.tracing.wrappers import noting_wrappers
from anyshape.system.patching import Hook, Patches, Rebind, RebindWhileTracing, version_of
from anyshape.system.versions import check_version

_TO_2_13, _FROM_2_14 = ("2.11", "2.13"), ("2.14", None)
_STARTS_DYNAMO = "it starts Dynamo inside our trace"
_NO_CHECKPOINT = "a checkpointed region is not recomputed in the compiled backward"
_NO_BACKWARD = "compiled code cannot use the backward of a custom autograd.Function"
_NO_TRANSFORM = "code that uses the transform runs in Python"
_NO_ARITHMETIC = "the symbolic numbers that PyTorch returns lack our arithmetic"
_RUNS_TWICE = "a library's operator runs again after a trace or a program that was given up"
_MANY_PROGRAMS = "transformers calls attention in several ways to suit PyTorch's kernels, and each needs a program"

# These are installed when the front end is loaded.
torch_patches = Patches(
    SwapCode("torch:cond", control_flow.traced_cond, _STARTS_DYNAMO),
    SwapCode("torch:while_loop", control_flow.refuse_while_loop, _STARTS_DYNAMO),
    SwapCode("torch._higher_order_ops.map:map", control_flow.traced_map, _STARTS_DYNAMO),
    SwapCode("torch:sym_ite", choose, "it refuses to choose between a size and a plain int"),
    RebindWhileTracing("torch:from_numpy", libraries.taking_symbolic_arrays, "it refuses an array of sizes"),
    SwapCode("torch.nn:Module._apply", nn.apply_to_module, "module.to() in a forward rebinds weights while tracing"),
    SwapCode("torch.nn:TransformerEncoder.forward", nn.encode, "it branches on the values of the padding mask"),
    SwapCode("torch.nn.modules.transformer:_detect_is_causal_mask", nn.detect_causal_mask,
             "torch.nn's transformers branch on the values of the mask"),
    SwapCode("torch.nn.functional:gaussian_nll_loss", nn.gaussian_loss, "it branches on the values of `var`"),
    SwapCode("torch.utils.checkpoint:_checkpoint_without_reentrant_generator", functions.around_checkpoint,
             _NO_CHECKPOINT, _TO_2_13),
    SwapCode("torch.utils.checkpoint:_checkpoint_without_reentrant_generator_impl", functions.around_checkpoint,
             _NO_CHECKPOINT, _FROM_2_14),
    # Up to 2.13, `Function.apply` calls `super().apply`, so this reaches even one that was bound to a name earlier.
    Rebind("torch.autograd.function:_SingleLevelFunction.apply", functions.traced_apply, _NO_BACKWARD, _TO_2_13),
    Rebind("torch.autograd:Function.apply", functions.traced_apply, _NO_BACKWARD, _FROM_2_14),
    RebindWhileTracing("torch._functorch.eager_transforms:grad_and_value_impl", traced_grad_and_value, _NO_TRANSFORM),
    SwapCode("torch.func:vjp", traced_vjp, _NO_TRANSFORM),
    Rebind("torch.autograd:Variable.__new__", traced_variable, "a traced Variable never requires grad"),
    RebindWhileTracing("torch:Tensor._make_wrapper_subclass", noting_wrappers,
                       "code that makes a tensor of a wrapper subclass runs in Python"),
    Rebind("torch:_check_with", libraries.traced_check, "PyTorch's checks of sizes import sympy, and can only guard"),
    Rebind("torch:SymInt.__new__", partial(constructor_for, TorchInt), _NO_ARITHMETIC),
    Rebind("torch:SymFloat.__new__", partial(constructor_for, TorchFloat), _NO_ARITHMETIC),
    Rebind("torch:SymBool.__new__", partial(constructor_for, TorchBool), _NO_ARITHMETIC),
    Hook("torch.optim.optimizer:register_optimizer_step_post_hook", gradients.count_step,
         "compiled code may keep using old weights after the step of a fused optimiser"),
)  # fmt: skip

# These are on while Python repeats a call.
repeating_patches = Patches(
    WhileRepeating("torch._ops:OpOverload.__call__", call_operator, _RUNS_TWICE),
    WhileRepeating("torch._ops:OpOverloadPacket.__call__", call_operator, _RUNS_TWICE),
)

# Each of these is installed by the first trace after the user has imported its module, which is slow to import.
_library_patches = Patches(
    # With no callback, a function from `torch.compile` runs as it was written.
    Rebind("torch._dynamo.eval_frame:_callback_from_stance", partial(answer_while_tracing, None),
           "a function from torch.compile starts Dynamo inside our trace"),
    # Setting PyTorch's `is_compiling` flag would serve too, but other threads would see it.
    Rebind("transformers.utils.import_utils:is_fake_tensor", libraries.true_for_proxies,
           "transformers reads the values of traced tensors"),
    Rebind("transformers.masking_utils:_ignore_causal_mask_sdpa", partial(answer_while_tracing, False), _MANY_PROGRAMS),
    Rebind("transformers.integrations.sdpa_attention:use_gqa_in_sdpa", partial(answer_while_tracing, True),
           _MANY_PROGRAMS),
    Rebind("transformers.pytorch_utils:is_torchdynamo_compiling", partial(answer_while_tracing, True),
           "transformers caches tables of positions by size, so each size needs a program"),
    Rebind("transformers.cache_utils:is_torchdynamo_compiling", partial(answer_while_tracing, True),
           "a cache with a recurrent state marks its new tensors for Dynamo, so its first call runs in Python"),
    waits_for_import=True,
)  # fmt: skip

_check_version_once = cache(check_version)


def patch_imported_libraries() -> None:
    if sys.modules.get("transformers"):
        _check_version_once("transformers", version_of("transformers"))
    _library_patches.install()
