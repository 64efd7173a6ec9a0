"""Each kind of kernel, at sizes that reach each of its variants, against PyTorch on the CPU."""

import math

import pytest
import torch
import torch.nn.functional as F
from gpu.placing import HAS_GPU, SLOW_TO_SIMULATE, assert_matches_the_cpu, needs_hardware, needs_simulator, placed
from support import assert_close, relative_error

import anyshape
from anyshape.backends.cuda import magnitudes, toolchain
from anyshape.backends.cuda.routines import Target

pytestmark = pytest.mark.usefixtures("gpu")
compile_function = toolchain.compile_function  # The simulator replaces it.
FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64
SOME_SLOW = [*FLOATS[:2], *(pytest.param(dtype, marks=SLOW_TO_SIMULATE) for dtype in FLOATS[2:])]
INTEGERS = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64
EDGES = [0.0, -0.0, 0.5, 1.5, -2.5, 1e-40, 3.0, math.inf, -math.inf, math.nan]


def real_functions(x, y):
    unary = "exp expm1 log log1p sqrt sin cos asin acos atan tanh erf sigmoid floor ceil trunc round neg abs"
    binary = x + y, x * y, x / y, x**y, x.atan2(y), x.maximum(y), x.minimum(y), x < y, x != y
    # PyTorch's own fmod fails for a denormal divisor.
    return [*(getattr(x, name)() for name in unary.split(" ")), *binary, x.fmod(y.round()), 1 / -x]


def integer_functions(x, y):
    quotients = x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")
    return *quotients, x + y, x * y, -x, x.abs(), ~x, x ^ y, x.maximum(y), x <= y, x.half(), x.bool(), x.to(torch.int8)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_of_reals(dtype):
    x, y = torch.cartesian_prod(*[torch.tensor(EDGES, dtype=dtype)] * 2).T
    assert_matches_the_cpu(real_functions, (x.contiguous(), y.contiguous()))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_functions_of_integers(dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.max, 0, 1, 7, 100, limits.min // 3, limits.max // 3], dtype=dtype)
    y = torch.tensor([3, 1, 100, limits.max, -7 if limits.min else 7], dtype=dtype)
    assert_matches_the_cpu(integer_functions, (x[:, None], y))


def test_one_plus_erf_is_close_everywhere():
    x = torch.cat([torch.linspace(-9, 9, 4001), torch.tensor([-1e30, 1e30, 1e-30, math.inf, math.nan])])
    actual = anyshape.compile(lambda x: 1 + x.erf())(placed(x)).cpu()
    torch.testing.assert_close(actual.double(), 1 + x.double().erf(), rtol=0, atol=2**-21, equal_nan=True)


def test_consecutive_negative_numbers_are_divided_one_by_one():
    def quotients(x):
        steps = torch.arange(x.shape[0], device=x.device) - 512
        written = x.clone()
        written[512::4] = -x[512::4]
        return steps // 8, steps.div(8, rounding_mode="trunc"), steps.fmod(8), written

    assert_matches_the_cpu(quotients, (torch.randn(2048),))


def rows(x):
    return x.softmax(-1), F.layer_norm(x, x.shape[-1:]), x.amax(-1), x.argmin(-1), (x > 2).any(-1), x.T.contiguous()


def columns(x):
    return x.mean(0), x.amin(0), x.mean(), x.softmax(0)


@pytest.mark.parametrize("function", [rows, columns])
def test_reductions(function):
    shapes = (1, 1), (9, 128), (3, 129), (2, 1024), (2, 2100), (1030, 2), *[(1, 33000)] * (HAS_GPU or function is rows)
    fast = assert_matches_the_cpu(function, *((torch.randn(shape),) for shape in shapes))
    assert len(fast.programs) == 1


def test_windows_and_padding():
    def layers(x, weight):
        pooled = F.max_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, (3, 2)), F.interpolate(x, scale_factor=1.5)
        return *pooled, F.conv2d(x, weight, padding=1, stride=2), torch.cat([x, x.flip(1)], 1), F.pad(x, (2, -1))

    assert_matches_the_cpu(layers, *((torch.randn(2, 3, n, n + 2), torch.randn(4, 3, 3, 3)) for n in (5, 12)))


def test_a_chain_of_convolutions_of_halves():
    shapes = (72, 3, 3, 3), (16, 72, 3, 2), (16, 8, 1, 3), (5, 16, 1, 1), (8, 3, 1, 1)
    weights = [torch.randint(-1, 2, shape).half() for shape in shapes]

    def chain(x, stem, wide, grouped, single, direct):
        y = F.conv2d(F.conv2d(x, stem, stride=2, padding=1).clamp(-2, 2), wide, padding=2, dilation=(2, 1)).clamp(-2, 2)
        return F.conv2d(F.conv2d(y, grouped, groups=2, padding="same") + y, single), F.conv2d(x, direct)

    on_device = placed(weights)
    fast = anyshape.compile(lambda x: chain(x, *on_device))
    for shape in (2, 3, 5, 8), (1, 3, 1, 1), (0, 3, 4, 4), *[(9, 3, 200, 190)] * HAS_GPU:
        x = torch.randint(-2, 3, shape).half()
        assert_close(fast(placed(x)), [y.half() for y in chain(x.float(), *(weight.float() for weight in weights))])
    assert len(fast.programs) == 1


@pytest.mark.parametrize("dtype", SOME_SLOW, ids=str)
def test_matmuls(dtype):
    layer = torch.nn.Linear(72, 40, dtype=dtype)
    on_device = placed(layer)
    fast = anyshape.compile(lambda x, y: (on_device(x).relu(), x @ y))
    # The simulated GPU has few processors, so that fewer rows reach each tile.
    for count in (0, 1, 70, 1500, 3000, 6000, 20000, 40000) if HAS_GPU else (0, 1, 70, 200, 400, 600):
        x, y = torch.randn(count, 72, dtype=dtype), torch.randn(2, 72, 5, dtype=dtype) / 8
        with torch.no_grad():
            wide = x.double()
            expected = F.linear(wide, layer.weight.double(), layer.bias.double()).relu(), wide @ y.double()
            assert_close(fast(*placed((x, y))), [one.to(dtype) for one in expected])
    assert len(fast.programs) == 1


def test_products_of_halves_whose_sizes_are_or_are_not_multiples_of_eight():
    fast = anyshape.compile(lambda x, y: (x @ y.flatten(1), x @ x.T))
    for rows, depth, *columns in (3, 16, 2, 4), (5, 12, 8, 1), (9, 8, 3, 3), (40, 72, 4, 10), (2, 0, 8, 1):
        x, y = (torch.randint(-3, 4, shape).half() for shape in ((rows, depth), (depth, *columns)))
        assert_close(fast(*placed((x, y))), (x @ y.flatten(1), x @ x.T))
    assert len(fast.programs) == 1


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=SLOW_TO_SIMULATE)], ids=str)
def test_the_largest_tiles(dtype):
    def products(x, y):
        return x @ y, x @ y.T.contiguous().T + 1

    fast, scale = anyshape.compile(products), 8 if HAS_GPU else 1
    for rows, depth, columns in (700, 72, 264), (650, 0, 264), (650, 8, 257):
        x, y = torch.randint(-2, 3, (rows * scale, depth)), torch.randint(-2, 3, (depth, columns + 2048 * HAS_GPU))
        assert_close(fast(*placed((x.to(dtype), y.to(dtype)))), [one.to(dtype) for one in products(x, y)])


def test_a_transposed_left_side_is_read_where_it_lies():
    fast = anyshape.compile(lambda x: x.unflatten(1, (3, 24)).flatten(1).T @ x)
    for depth in 1, 37, 200:
        x = torch.randint(-3, 4, (depth, 72)).half()
        assert_close(fast(placed(x)), x.T @ x)
    assert len(fast.programs[0].schedule.launches) == 1


def test_a_product_of_float32_keeps_every_bit_and_every_extreme():
    fast, largest = anyshape.compile(torch.matmul), torch.finfo().max
    x = torch.randn(20, 20) * 10.0 ** torch.randint(-25, 35, (20, 20))
    x[0, :2] = torch.tensor([largest, -largest])
    for left, right in (x, torch.eye(20)), (torch.eye(20), x):
        assert torch.equal(fast(*placed((left, right))).cpu(), x)
    edges = torch.tensor([0.0, 1.0, -1.2345678, largest, math.inf, -math.inf, math.nan])[:, None]
    assert_close(fast(*placed((edges, edges.T))), edges * edges.T)
    x, y = torch.rand(8, 4096), torch.rand(4096, 8)
    assert relative_error(fast(*placed((x, y))), x.double() @ y.double()) < 1e-6


def attention(q, k, v, mask):
    attend = F.scaled_dot_product_attention
    fixed = (x[..., :16].reshape(*x.shape[:-1], 16) for x in (q, k, v))
    return attend(q, k, v, mask, enable_gqa=True), attend(*fixed, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("dtype", SOME_SLOW, ids=str)
def test_attention_with_masks_and_grouped_heads(dtype):
    fast = anyshape.compile(attention)
    for queries, keys, width in (1, 1, 16), (3, 70, 24), (70, 33, 80), *[(130, 140, 64), (300, 600, 128)] * HAS_GPU:
        q, k, v = (torch.randn(1, heads, n, width).to(dtype) for heads, n in ((4, queries), (2, keys), (2, keys)))
        mask = torch.rand(queries, keys) < 0.7
        mask[-1] = queries == 1
        expected = attention(q.double(), k.double(), v.double(), mask)
        assert_close(fast(*placed((q, k, v, mask))), [one.to(dtype) for one in expected])


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=SLOW_TO_SIMULATE)], ids=str)
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_a_few_queries_over_many_keys(dtype, gpu):
    """Heads that share keys share a task, and the keys are taken in parts."""

    def step(q, k, v, mask):
        q, k, v = (x.unflatten(-1, (heads, 24)).transpose(1, 2) for x, heads in ((q, 6), (k, 2), (v, 2)))
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True) + 1

    fast = anyshape.compile(step)
    for batch, queries, keys in (1, 1, 600), (2, 2, 513), (3, 1, 70), (1, 7, 520), *[(2, 1, 20000)] * HAS_GPU:
        q, k, v = (torch.randn(batch, n, heads * 24).to(dtype) for heads, n in ((6, queries), (2, keys), (2, keys)))
        mask = torch.rand(batch, 6, queries, keys) < 0.7
        mask[0, 1], mask[0, 2, :, : keys // 2 + 40], q[0, 0, 80] = False, False, math.nan
        expected = step(q.double(), k.double(), v.double(), mask).to(dtype)
        assert_close(fast(*placed((q, k, v, mask))), expected)
    assert len(fast.programs) == 1 and (HAS_GPU or "join_parts" in {source.name for source in gpu.launched})


def sequences(x):
    return x.cumsum(-1), x.cumsum(0), x.cummax(-1).values, (x > 0).nonzero(), *x.sort(stable=True), x.topk(1).values


def test_running_totals_and_sorts():
    shapes = (1, 1), (3, 64), (2, 65), (70, 3), (1, 2500)
    assert_matches_the_cpu(sequences, *((torch.randint(-20, 20, shape).float(),) for shape in shapes))


def scatters(x, index, values):
    combined = [x.scatter_reduce(0, index, values, how) for how in ("sum", "prod", "amax", "amin")]
    return x.scatter(0, index, values), *combined


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_stores_that_meet(dtype):
    index, values = torch.randint(0, 19, (150,)), (torch.randint(0, 2, (150,)) * 2 - 1).to(dtype)
    assert_matches_the_cpu(scatters, (torch.arange(20).to(dtype), index, values))


def test_indices_of_64_bits_give_the_same(monkeypatch):
    monkeypatch.setattr(magnitudes, "_LIMIT", 0.0)
    widths, with_indices = set(), toolchain.with_indices
    monkeypatch.setattr(toolchain, "with_indices", lambda source, bits: widths.add(bits) or with_indices(source, bits))
    assert_matches_the_cpu(lambda x: (*rows(x), *sequences(x), x @ x.T), (torch.randn(5, 70).round(),))
    assert 64 in widths


def test_a_position_beyond_32_bits_takes_wide_indices():
    def sample(x, step):
        spread = x[:, None].expand(x.shape[0], step).flatten()
        return spread[::step] * 1

    assert_close(anyshape.compile(sample)(placed(torch.arange(9.0)), 2**30), torch.arange(9.0))


@needs_hardware
def test_more_than_2_to_the_31_elements():
    x = torch.ones(2**31 + 5, dtype=torch.int8, device="cuda")
    x[-1] = 3
    doubled, total = anyshape.compile(lambda x: (x + x, x.sum()))(x)
    assert (doubled[-2:].tolist(), total.item()) == ([2, 6], 2**31 + 7)


@needs_simulator
def test_a_hint_leaves_one_tile_that_serves_every_size(gpu):
    weight = (torch.randn(64, 256) / 8).half().cuda()
    fast, x = anyshape.compile(lambda x: x @ weight), torch.randn(3, 64).half().cuda()
    anyshape.mark_dynamic(x, 0, hint_override=4096)
    for given in x, torch.randn(200, 64).half().cuda():
        assert relative_error(fast(given), given.float() @ weight.float()) < 1e-3
    assert len({source for source in gpu.launched if source.name == "matmul"}) == 1


@needs_simulator
@pytest.mark.parametrize("architecture", [90, pytest.param(86, marks=pytest.mark.slow)])
def test_every_kind_of_kernel_compiles(gpu, architecture, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x, index = torch.randn(3, 70), torch.randint(0, 3, (3, 70))
    heads, weight = torch.randn(1, 2, 40, 16).half(), torch.randn(64, 64).bfloat16().cuda()

    def everything(x, index, heads):
        products = F.scaled_dot_product_attention(heads, heads, heads), x[:, :64].bfloat16() @ weight, x @ x.T
        return *products, x.softmax(-1), x.cumsum(1), x.argsort(), *scatters(x, index, x)[:3], sum(real_functions(x, x))

    anyshape.compile(everything)(*placed((x, index, heads)))
    sources = dict.fromkeys(gpu.launched)
    assert {"matmul", "attention", "rows", "check", "prefix", "merge_runs", "scatter_combine"} <= {
        source.name for source in sources
    }
    target = Target(architecture, 100, 232448 if architecture == 90 else 101376)
    for source in sources:
        if not target.overlaps_launches:
            if source.name not in ("matmul", "attention"):
                continue
            source = source._replace(text="".join(x for x in source.text.splitlines(True) if "gdc_" not in x))
        assert compile_function(toolchain.function_of(source), source, target).code.startswith(b"\x7fELF")
