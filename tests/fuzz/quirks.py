"""The calls on which eager PyTorch is no oracle."""


def repeats_memory(x):
    reach = 0
    for step, size in sorted((step, size) for step, size in zip(x.stride(), x.shape, strict=True) if size > 1):
        if step <= reach:
            return True
        reach += step * (size - 1)
    return False


def eager_is_unreliable(case, step, values, result):
    text, operands = step.text, [values[name] for name in step.operands]
    if not result.numel():
        return (
            ("conv_transpose" in text and 0 in result.shape[2:])  # Only some of its kernels notice.
            or "pixel_unshuffle" in text  # It returns its operand.
            or ("pdist" in text and case.has_gradients)  # The backward kills the process.
            or ("_norm(" in text and not result.is_floating_point())  # These two skip their checks.
            or ("attn_mask" in text and bool(case.padding) and result.shape[:2] != values[case.padding].shape)
        )
    if "median(" in text:  # It misreads an expanded axis.
        return any(map(repeats_memory, operands))
    if "_scatter(" in text and any(map(repeats_memory, operands[:1])):  # Its copy keeps the overlap.
        return True
    if "hardsigmoid" in text:  # Its backward has a sixth in float32.
        return case.has_gradients and result.element_size() == 8
    if "_scatter(" in text and not result.is_floating_point():  # No integer is defined for a NaN or an infinity.
        return not all(x.isfinite().all() for x in operands)
    return False
