"""Compile-time constants, variants and tiling functions, and kernels as PyTorch operators."""

import math

import numpy as np
import pytest
import torch

import hixl
from hixl.streams.kernel import as_reduction
from tests.support import caught

ROW_SUMS = """
void row_sums(int64_t row, int64_t num_rows, const T* x, T* sums) {
  static const int64_t shape[] = SHAPE;
  _Static_assert(WIDTH > 0, "a macro is known at compile time");
  sums[row] = 0;
  for (int i = 0; i < WIDTH; ++i) sums[row] += x[row * shape[1] + i];
}
"""

# Marks the first `*count` elements with the variant that ran.
MARK = """
void mark(int64_t block, int64_t num_blocks, const int64_t* count, int64_t* marks) {
  for (int64_t i = block * TILE; i < (block + 1) * TILE && i < *count; ++i) marks[i] = SIGN * TILE;
}
void plan(hixl_tiling* tiling, const int64_t* count, int64_t* marks) {
  int64_t tile = *count == 13 ? 5 : *count < 8 ? 1 : 4;
  tiling->num_blocks = *count < 0 ? *count : (*count + tile - 1) / tile;
  tiling->key = TILING_KEY(tile, *count % 2 ? -1 : 1);
}
"""
TEMPLATE = {"TILE": (1, 4), "SIGN": (1, -1)}


@pytest.fixture
def stream():
    with hixl.Stream() as started:
        yield started


def test_a_kernel_is_compiled_once_for_each_shape_and_dtype(stream, tmp_path):
    def constants(x, sums):
        return {"T": x.dtype, "WIDTH": x.shape[1], "SHAPE": x.shape}

    kernel = hixl.Kernel(ROW_SUMS, "row_sums", constants=constants)
    for shape, dtype in [((3, 5), "float32"), ((2, 7), "int16"), ((3, 5), "float32")]:
        x, sums = np.arange(math.prod(shape), dtype=dtype).reshape(shape), np.ones(shape[0], dtype)
        stream.launch(kernel, len(x), x, sums)
        stream.synchronize()
        assert (sums == x.sum(1)).all()
    assert len(list((tmp_path / "kernels").iterdir())) == 2


def test_constants_keep_their_exact_values(stream):
    values = 0.1, -math.inf, math.nan, np.float32(1e-40), -(2**53), True
    source = """void put(int64_t block, int64_t num_blocks, double* out) {
      const double values[] = VALUES;
      out[block] = values[block];
    }"""
    out = np.zeros(len(values))
    stream.launch(hixl.Kernel(source, "put", constants={"VALUES": values}), len(out), out)
    stream.synchronize()
    np.testing.assert_array_equal(out, [float(each) for each in values])


def test_a_tiling_function_reads_an_earlier_result_at_each_replay(stream):
    kernel = hixl.Kernel(MARK, "mark", template=TEMPLATE, tiling="plan")
    wanted, count, marks = np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros(20, np.int64)
    with stream.capture() as graph:
        stream.copy(count, wanted)
        stream.copy(marks, np.zeros_like(marks))
        stream.launch(kernel, 0, count, marks)
    assert len(graph._capture.steps) == 1  # one native call

    for wanted[0], mark in [(3, -1), (18, 4), (0, 0), (9, -4), (6, 1)]:
        stream.replay(graph)
        stream.synchronize()
        assert marks.tolist() == [mark] * wanted[0] + [0] * (20 - wanted[0])

    for wanted[0], words in [(13, "a key that no variant has"), (-2, "-2 blocks")]:
        stream.replay(graph)
        error = caught(stream.synchronize)
        assert isinstance(error, hixl.UsageError) and words in str(error) and not marks.any()

    count[0] = 20
    assert [kernel.tiling_key(SIGN=sign, TILE=4) for sign in (1, -1)] == [2, 3]
    stream.launch(kernel.variant(3), 2, count, marks)
    stream.synchronize()
    assert marks.tolist() == [-4] * 8 + [0] * 12
    assert repr(kernel.variant(3)) != repr(kernel.variant(2))


def test_bad_constants_and_templates_are_refused(stream):
    def build(**options):
        return hixl.Kernel(MARK, "mark", **{"template": TEMPLATE, **options})

    kernel, array = build(), np.zeros(1, np.int64)
    for words, call in [
        ("not the name", lambda: build(constants={"A B": 1})),
        ("must be a number", lambda: build(constants={"A": "1;\n#error"})),
        ("must be a number", lambda: build(constants={"A": None})),
        ("64 bits", lambda: build(constants={"A": 2**63})),
        ("map names", lambda: stream.launch(build(constants=lambda *_: 3), 1, array, array)),
        ("needs integers", lambda: build(template={"TILE": []})),
        ("needs integers", lambda: build(template={"TILE": [0.5]})),
        ("limit is 256", lambda: build(template={"TILE": range(17), "SIGN": range(16)})),
        ("missing", lambda: build(tiling="missing")),
        ("no variant has", lambda: kernel.tiling_key(TILE=4)),
        ("no variant has", lambda: kernel.tiling_key(TILE=2, SIGN=1)),
        ("keys 0 to 3", lambda: kernel.variant(4)),
        ("choose one", lambda: stream.launch(kernel, 1, array, array)),
        ("no tiling function", lambda: as_reduction(build(tiling="plan"), array.dtype)),
    ]:
        error = caught(call)
        assert isinstance(error, hixl.UsageError) and words in str(error)


SCALE = """
void scale(int64_t block, int64_t num_blocks, const T* x, double factor, T* y) {
  for (int64_t i = block; i < N; i += num_blocks) y[i] = x[i] * factor;
}
void fill(int64_t block, int64_t num_blocks, T* x, int64_t value) { x[block] = value; }
"""


def specialized(name):
    return hixl.Kernel(SCALE, name, constants=lambda x, *_: {"T": x.dtype, "N": x.size})


def test_a_kernel_is_a_torch_operator():
    scale = specialized("scale").register_operator(
        "hixl_test::scale(Tensor x, float factor=2.0) -> Tensor",
        outputs=lambda x, factor: x.new_empty(x.shape),
        num_blocks=2,
    )
    fill = specialized("fill").register_operator(
        "hixl_test::fill(Tensor(a!) x, int value) -> ()", num_blocks=lambda x, _: x.numel()
    )
    x = torch.arange(6.0).reshape(2, 3).t()
    assert torch.ops.hixl_test.scale is scale
    assert torch.equal(scale(x), x * 2) and torch.equal(scale(x, factor=3), x * 3)
    assert scale(x.to("meta")).shape == (3, 2)
    fill(x.t(), 7)
    assert (x == 7).all()
    assert "contiguous" in str(caught(fill, x, 1))

    undeclared = specialized("fill").register_operator("hixl_test::lie(Tensor x, int value) -> ()")
    assert isinstance(caught(undeclared, x, 1), hixl.CompileError)
    for words, schema in [
        ("not an operator's schema", "hixl_test::a(Tensor"),
        ("namespace::name", "a(Tensor x) -> ()"),
        ("positional argument", "hixl_test::a(str x) -> ()"),
        ("only new tensors", "hixl_test::a(Tensor x) -> int"),
        ("pass `outputs`", "hixl_test::a(Tensor x) -> Tensor"),
        ("refuses", "hixl_test::fill(Tensor(a!) x, int value) -> ()"),
    ]:
        error = caught(specialized("fill").register_operator, schema)
        assert isinstance(error, hixl.UsageError) and words in str(error)
