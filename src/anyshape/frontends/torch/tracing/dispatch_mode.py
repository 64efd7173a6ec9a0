"""The mode that receives ATen's operators while code is traced, and translates, decomposes or falls back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from anyshape.dispatch.binding import BindingError
from anyshape.errors import DataDependentError, GradientError, UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.aten import TRANSLATIONS, Translation
from anyshape.frontends.torch.aten.complex import COMPLEX_TRANSLATIONS, MAKE_COMPLEX
from anyshape.frontends.torch.aten.recurrent import HIDDEN_FROM_AUTOCAST
from anyshape.frontends.torch.aten.table import NotTranslated
from anyshape.frontends.torch.tensors import is_wrapper, result_device, tensors_in
from anyshape.frontends.torch.tracing.autocast import NO_AUTOCAST
from anyshape.frontends.torch.tracing.derivatives import DERIVATIVES, PIECEWISE_LINEAR
from anyshape.frontends.torch.tracing.dim_orders import CHANNELS_LAST, contiguous, note_results, require_viewable
from anyshape.frontends.torch.tracing.fallback import FallbackCall, as_array, why_not
from anyshape.frontends.torch.tracing.flow import (
    OperatorCall,
    note_untracked_views,
    set_needs_grad,
    with_operand_copied,
)
from anyshape.frontends.torch.tracing.forms import can_rebind, out_names, pure_form, resized_for
from anyshape.frontends.torch.tracing.proxy import ComplexProxy, Proxy, Translator, our_dtype
from anyshape.frontends.torch.tracing.speculation import speculated_values
from anyshape.frontends.torch.tracing.wrappers import Wrappers, sees_composites
from anyshape.graph import Tracer
from anyshape.graph.aliases import Storage
from anyshape.introspect.observation import RunEagerly
from anyshape.support.pytree import unnested
from anyshape.system.cpython import with_events, without_events
from anyshape.tensor import DType, Tensor

_COMPOSITE = private.DispatchKey.CompositeImplicitAutograd
_AUTOCAST, _GPU_AUTOCAST = private.DispatchKey.AutocastCPU, private.DispatchKey.AutocastCUDA
_RESHAPE_IN_PLACE = {f"aten::{name}_" for name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims")}
_DETACH_IN_PLACE, _LIFT_FRESH = torch.ops.aten.detach_.default, torch.ops.aten.lift_fresh.default
_VIEW = torch.ops.aten.view.default, torch.ops.aten.view_as.default
_IN_PLACE_OPERATORS = {"__iand__": "__and__", "__ior__": "__or__", "__ixor__": "__xor__"}
_WITHOUT_GRAD = (
    "aten::detach", "aten::new_", "aten::rand", *(f"aten::{name}_like" for name in ("zeros", "ones", "empty", "full"))
)  # fmt: skip


class _MissingOperator(UnsupportedError):
    def __init__(self, operator: Any, detail: str | None = None) -> None:
        super().__init__(
            f"the operator {operator.name()} is not supported",
            because=[detail] if detail else [],
            fix="move this step out of the compiled function, or write it with other operators",
        )


def _translation_of(operator: Any) -> Translation | None:
    namespace, _, name = private.schema_of(operator).name.partition("::")
    overload = private.schema_of(operator).overload_name or "default"
    if namespace != "aten" or any(argument.is_out for argument in private.schema_of(operator).arguments):
        return None
    found = TRANSLATIONS.get(f"{name}.{overload}") or TRANSLATIONS.get(name)
    if found or not private.schema_of(operator).is_mutable or torch.Tag.inplace_view in operator.tags:
        return found
    pure_name = _IN_PLACE_OPERATORS.get(name) or name.removesuffix("_")
    pure = TRANSLATIONS.get(f"{pure_name}.{overload}") or TRANSLATIONS.get(pure_name)
    if pure is None:
        return None

    def in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = pure(x, *args, **kwargs)
        return x if result is x else x._update(result)

    return in_place


class TracingDispatchMode(private.DispatchMode):
    """Records ATen calls. It runs with autograd excluded, so linear, layer_norm and attention arrive undecomposed."""

    def __init__(self, tracer: Tracer, constant_draw: Callable[..., torch.Tensor | None]) -> None:
        super().__init__()
        self._tracer, self._constant_draw = tracer, constant_draw
        self.checks_views = False
        self._call_records_grad = torch.is_grad_enabled()
        self.autocasts = NO_AUTOCAST  # PyTorch hides autocast from us, so the function mode notes it on the way in.
        self.failed_fallback: str | None = None
        self.wrappers = Wrappers()
        self.function_mode: Callable[[], Any] = nullcontext  # It returns the function mode, which refers to this one.
        self._in_wrappers: list[tuple[Any, ...]] = []  # Each is an operator and the ids of its operands.
        self._in_composite = False
        self._written: list[Storage] = []
        self._over_arrays: list[tuple[torch.Tensor, torch.Tensor, Any]] = []
        # Inside one of PyTorch's composites, a fallback is better than a guard on data.
        tracer.environment.speculate = lambda symbols: (
            None if self._in_composite else speculated_values(tracer, symbols)
        )

    @without_events
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "profiler":  # It times the trace, and leaves nothing in the graph.
            return operator(*args, **kwargs or {})
        kwargs = dict(kwargs or {})
        if any(map(is_wrapper, types)):
            return self._through_wrappers(operator, types, args, kwargs)
        memory_format = kwargs.pop("memory_format", None) or next(filter(_is_format, args), None)
        if self._tracer.is_seeded and (drawn := self._constant_draw(operator, args, kwargs)) is not None:
            operator, args, kwargs = _LIFT_FRESH, (drawn,), {}
        if operator is _DETACH_IN_PLACE and isinstance(args[0], Proxy):  # The last step of `torch.tensor()`.
            set_needs_grad(args[0], False)
            return args[0]
        if operator is _LIFT_FRESH and type(args[0]) is torch.Tensor:
            with private.without_function_modes():
                copy = None if args[0].untyped_storage().resizable() else args[0].clone()
            if copy is not None:
                self._over_arrays.append((args[0], copy, result := self._natively(operator, args, kwargs)))
                return result
        try:
            result = self._natively(operator, args, kwargs)
        except _MissingOperator:
            if self._in_composite:
                raise
        else:
            return self._laid_out(operator, args, result, memory_format)
        return self._laid_out(operator, args, self._fall_back(operator, args, kwargs), memory_format)

    def _through_wrappers(self, operator: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Traces the subclasses' own `__torch_dispatch__`, which gets the operators that it would get from eager."""
        name, operands = operator.name(), tensors_in((*args, *kwargs.values()))
        if (call := (operator, *map(id, operands))) in self._in_wrappers:
            raise _MissingOperator(operator, "the subclass hands it back to PyTorch, which implements it in C++")
        self.wrappers.before_dispatch(operator, operands)
        is_composite = private.has_kernel(name) and private.has_kernel_for_key(name, _COMPOSITE)
        if is_composite and not (self._in_wrappers or sees_composites(operands)):
            with self:
                return with_events(partial(private.caller_by_key(operator), _COMPOSITE, *args, **kwargs))
        kinds = tuple(filter(is_wrapper, types))
        self._in_wrappers.append(call)
        try:
            with self, self.function_mode():
                for kind in kinds:
                    result = with_events(partial(kind.__torch_dispatch__, operator, kinds, args, kwargs))
                    if result is not NotImplemented:
                        return result
        finally:
            self._in_wrappers.pop()
        raise _MissingOperator(operator, "no subclass among its operands implements it")

    def _laid_out(self, operator: Any, args: Any, result: Any, memory_format: Any) -> Any:
        if args and result is args[0] and memory_format in (*CHANNELS_LAST, torch.contiguous_format):
            return self.run("contiguous", contiguous, (result, memory_format), {})  # This may copy after all.
        note_results(self._tracer, operator, args, result, memory_format)
        if self.checks_views and operator in _VIEW and isinstance(result, Proxy):
            require_viewable(self._tracer, Translator(self._tracer, True).traced(args[0]), result.traced.sizes)
        if operator.is_view and not operator.name().startswith(_WITHOUT_GRAD):
            note_untracked_views(self._tracer, args[0], result)
        return result

    @without_events
    def refuse_shared_arrays(self) -> None:
        """A tensor from `from_numpy` is traced as a copy of the array, which is wrong once either is written to."""
        for shared, copy, result in self._over_arrays:
            is_written = isinstance(result, Proxy) and self._tracer.alias_of(result.traced).storage.written
            if is_written or as_array(shared).tobytes() != as_array(copy).tobytes():
                raise RunEagerly("the code writes to memory that a tensor shares with a NumPy array")

    def _natively(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_complex = private.schema_of(operator).name in MAKE_COMPLEX or _holds_complex((*args, *kwargs.values()))
        translation = _complex_translation_of(operator) if is_complex else _translation_of(operator)
        if translation is None:
            if is_complex:
                raise _MissingOperator(operator)
            pure = pure_form(operator)
            return self._through(pure, operator, args, kwargs) if pure else self._decompose(operator, args, kwargs)
        if any(self.autocasts) and translation in HIDDEN_FROM_AUTOCAST:
            raise _MissingOperator(operator, "not under autocast")
        args = [argument for argument in args if not _is_format(argument)]
        try:
            keeps_grad, writes = not operator.name().startswith(_WITHOUT_GRAD), private.schema_of(operator).is_mutable
            return self.run(operator.name(), translation, args, kwargs, keeps_grad, writes, is_complex)
        except (BindingError, NotTranslated):
            raise _MissingOperator(operator) from None

    def _through(self, pure: Any, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Functionalizes an in-place or `out=` call: it traces the pure operator, and then a write."""
        names = out_names(operator)
        targets = [kwargs[name] for name in names] or [args[0]]
        if torch.Tag.inplace_view in operator.tags:
            if private.schema_of(operator).name not in _RESHAPE_IN_PLACE or not can_rebind(args[0]):
                raise _MissingOperator(operator)
            args[0].rebind(self._natively(pure, args, kwargs).traced)
            return args[0]
        if not all(isinstance(target, torch.Tensor) for target in targets):
            raise _MissingOperator(operator)
        options = {name: value for name, value in kwargs.items() if name not in names}
        if names and any(parameter.name == "layout" for parameter in private.schema_of(pure).arguments):
            options["dtype"] = targets[0].dtype
        with self._inside_composite():
            results = unnested(self._natively(pure, args, options))
        # With an `out` of another dtype, some operators compute in that one and others refuse.
        if names and [result.dtype for result in results] != [target.dtype for target in targets]:
            raise _MissingOperator(operator)
        for target, result in zip(targets, results, strict=True):
            self._write(target, result, is_out=bool(names))
        return tuple(targets) if targets[1:] else targets[0]

    def _write(self, target: torch.Tensor, result: torch.Tensor, is_out: bool) -> None:
        ours, new = map(Translator(self._tracer, takes_pairs=True).traced, (target, result))
        if not (is_out and resized_for(target, ours, new)):
            self.run("aten::copy_", lambda *_: ours._update(new), (target, result), {}, writes=True, takes_pairs=True)

    def _fall_back(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if obstacle := why_not(operator, args, kwargs):
            raise _MissingOperator(operator, obstacle)
        call = FallbackCall(self._tracer, operator, args, kwargs)
        needs_grad = (call.translator.reads_grad and torch.is_grad_enabled()) or self._in_custom_function()
        notes = OperatorCall(self._tracer, call.arguments)
        try:
            returned, written = call.record(self.autocasts, needs_grad)
        except Exception:
            self.failed_fallback = operator.name()
            raise
        if needs_grad:
            notes.note_fallback(call.given)
        notes.note_results(returned, call.given, torch.is_grad_enabled(), self._in_custom_function())
        for target, value in zip(call.targets, written, strict=True):
            kind = ComplexProxy if target.is_complex() else Proxy
            self._write(target, kind(value, needs_grad, target.device), is_out=bool(out_names(operator)))
        return returned

    @without_events
    def run(
        self,
        name: str,
        translation: Translation,
        args: Any,
        kwargs: dict[str, Any],
        keeps_grad: bool = True,
        writes: bool = False,
        takes_pairs: bool = False,
    ) -> Any:
        translator = Translator(self._tracer, takes_pairs)
        options = {option: translator.to_ours(value) for option, value in kwargs.items()}
        ours, device = translator.to_ours(args), result_device(name, args, kwargs)
        notes = OperatorCall(self._tracer, (*ours, *options.values()))
        result = translation(*with_operand_copied(self._tracer, name, ours), **options)
        default = our_dtype(torch.get_default_dtype())
        if default is not DType.float32 and _is_default_float(result, translator):
            if translator.dtypes:
                raise UnsupportedError(
                    f"promoting integers to the default dtype {default} is not supported", fix="convert them first"
                )
            result = translation(*ours, **{**options, "dtype": default})
        records, is_hidden = keeps_grad and torch.is_grad_enabled(), self._in_custom_function()
        needs_grad = (records and translator.reads_grad) or is_hidden
        notes.note_writes(name, ours[:1] if writes else (), records)
        if needs_grad and name in DERIVATIVES:
            DERIVATIVES[name](self._tracer, result, *ours, **options)
        if needs_grad and name in PIECEWISE_LINEAR:
            self._tracer.flow.piecewise_linear.add(self._tracer.alias_of(unnested(result)[0]).storage.value)
        result = translator.to_torch(result, needs_grad, device)
        notes.note_results(result, (*args, *kwargs.values()), records, is_hidden)
        if needs_grad and not writes:
            notes.note_unsaved(name, result)
        if writes and isinstance(args[0], torch.Tensor):
            alias = self._tracer.alias_of(translator.traced(args[0]))
            self._written.append(alias.storage)
            if needs_grad and not alias.is_detached:
                self._note_gradient_write(args[0], self._written[-1])
        if args and isinstance(source := args[0], Proxy):
            if writes and needs_grad:
                source.take_grad()
            for view in result if isinstance(result, list) else [result]:
                if keeps_grad and isinstance(view, Proxy):
                    view.link_if_view_of(source)
        return result

    def _note_gradient_write(self, target: torch.Tensor, storage: Storage) -> None:
        if storage.owner and not storage.records_grad:
            if target.needs_grad if isinstance(target, Proxy) else target.requires_grad:
                raise GradientError(
                    "compiled code cannot write in place to a tensor from outside it that requires grad",
                    fix="write under torch.no_grad(), or to a clone()",
                )
            storage.records_grad = True

    def _in_custom_function(self) -> bool:
        """Detects a C++ autograd function, which runs with both grad modes off. All that it computes may need grad."""
        return self._call_records_grad and not (private.is_forward_grad_enabled() or torch.is_inference_mode_enabled())

    def _decompose(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Traces a composite. One of ATen's is wholly translated or wholly a fallback; a user's may be a mixture."""
        name = operator.name()
        if not (private.has_kernel(name) and private.has_kernel_for_key(name, _COMPOSITE)):
            raise _MissingOperator(operator)
        is_aten, earlier_writes = operator.namespace == "aten", len(self._written)
        try:
            with (
                self,
                self._inside_composite(is_aten),
                private.excluding_key(_AUTOCAST, not self.autocasts.cpu),
                private.excluding_key(_GPU_AUTOCAST, not self.autocasts.cuda),
            ):
                composite = partial(private.caller_by_key(operator), _COMPOSITE, *args, **kwargs)
                return composite() if is_aten else with_events(composite)
        except RuntimeError as error:
            # A plain RuntimeError may only mean that the composite needs fixed sizes. If not, the fallback raises it.
            may_run = type(error) is RuntimeError or isinstance(error, UnsupportedError | DataDependentError)
            if not may_run or not (is_aten or "symbolic" in str(error)):
                raise
            translator = Translator(self._tracer, takes_pairs=True)
            for leaf in unnested((*args, *kwargs.values())):
                storage = isinstance(leaf, torch.Tensor) and self._tracer.alias_of(translator.traced(leaf)).storage
                if storage in self._written[earlier_writes:]:
                    raise UnsupportedError(f"the operator {name} is not supported in this form") from error
            raise _MissingOperator(operator) from None

    @contextmanager
    def _inside_composite(self, is_inside: bool = True) -> Iterator[None]:
        before, self._in_composite = self._in_composite, self._in_composite or is_inside
        try:
            yield
        finally:
            self._in_composite = before


def _is_format(value: object) -> bool:
    return isinstance(value, torch.memory_format)


def _holds_complex(values: Any) -> bool:
    kinds = (x.dtype if isinstance(x, torch.Tensor) else x for x in unnested(values))
    return any(type(x) is complex or (type(x) is torch.dtype and x.is_complex) for x in kinds)


def _complex_translation_of(operator: Any) -> Translation | None:
    if operator.namespace != "aten" or out_names(operator):
        return None
    return COMPLEX_TRANSLATIONS.get(operator.__name__) or COMPLEX_TRANSLATIONS.get(operator.__name__.partition(".")[0])


def _is_default_float(result: object, translator: Translator) -> bool:
    return isinstance(result, Tensor) and result.dtype is DType.float32 and DType.float32 not in translator.dtypes
