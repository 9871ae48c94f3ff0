"""The fused operators that do not communicate, against NumPy loops in float64."""

import itertools

import numpy as np
import torch
import torch_npu

from collectives.npu import NotCoveredError
from tests.collectives.checklist import Checklist
from tests.support import caught

CHECKS = Checklist()


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(dtype).npu()


def exact(tensor):
    return tensor.detach().cpu().double().numpy()


def assert_near(tensor, expected, tolerance=1e-4):
    assert tensor.device.type == "npu"
    np.testing.assert_allclose(exact(tensor), expected, rtol=tolerance, atol=tolerance, strict=True)


def assert_refused(kind, words, function, *arguments, **options):
    error = caught(function, *arguments, **options)
    assert isinstance(error, kind) and words in str(error), repr(error)


@CHECKS.add
def rms_norm_swiglu_and_rotary_mul(_):
    torch.manual_seed(0)
    for dtype, tolerance in (torch.float32, 1e-5), (torch.bfloat16, 1e-2):
        x, gamma = random(2, 3, 8, dtype=dtype), random(3, 8, dtype=dtype)
        values = exact(x)
        y, factor = torch_npu.npu_rms_norm(x, gamma, epsilon=0.5)
        expected = ((values**2).mean((1, 2), keepdims=True) + 0.5) ** -0.5
        assert (y.dtype, factor.dtype) == (dtype, torch.float32)
        assert_near(factor, expected)
        assert_near(y, values * expected * exact(gamma), tolerance)

        gate, value = values[:1], values[1:]
        assert_near(torch_npu.npu_swiglu(x, dim=0), gate / (1 + np.exp(-gate)) * value, tolerance)

        # A rotation multiplies each pair of values, as a complex number, by a unit.
        angle = np.random.default_rng(0).uniform(0, 6, (3, 4))
        for mode, real, imaginary in [
            ("half", slice(0, 4), slice(4, 8)),
            ("interleave", slice(0, 8, 2), slice(1, 8, 2)),
        ]:
            angles, expected = np.empty((3, 8), "float32"), np.empty_like(values)
            angles[:, real] = angles[:, imaginary] = angle
            turned = (values[..., real] + 1j * values[..., imaginary]) * np.exp(1j * angle)
            expected[..., real], expected[..., imaginary] = turned.real, turned.imag
            angles = torch.from_numpy(angles).npu()
            rotated = torch_npu.npu_rotary_mul(x, angles.cos(), angles.sin(), mode)
            assert_near(rotated, expected, tolerance)

    x = random(4, 8).requires_grad_()
    on_cpu = x.detach().cpu().requires_grad_()
    torch_npu.npu_rms_norm(x, torch.ones(8).npu())[0][:, 0].sum().backward()
    torch.nn.functional.rms_norm(on_cpu, [8], eps=1e-6)[:, 0].sum().backward()
    assert_near(x.grad, exact(on_cpu.grad))
    assert_refused(RuntimeError, "gamma is on the CPU", torch_npu.npu_rms_norm, x, torch.ones(8))
    assert_refused(RuntimeError, "gamma has shape", torch_npu.npu_rms_norm, x, random(4))
    assert_refused(RuntimeError, "odd", torch_npu.npu_swiglu, random(3))
    assert_refused(NotCoveredError, "quarter", torch_npu.npu_rotary_mul, x, x, x, "quarter")


def slow_attention(q, k, v, sees, bias=None):
    """In the layout BNSD. Returns the output, and the logarithm of each softmax's sum."""
    output, log_sums = np.zeros((*q.shape[:3], v.shape[3])), np.zeros(q.shape[:3])
    for b, n, i in np.ndindex(q.shape[:3]):
        head, seen = n * k.shape[1] // q.shape[1], [j for j in range(k.shape[2]) if sees(i, j)]
        extra = 0 if bias is None else bias[b, n, i, seen]
        weights = np.exp((k[b, head, seen] @ q[b, n, i] + extra) * 0.3)
        if seen:
            output[b, n, i] = weights @ v[b, head, seen] / weights.sum()
            log_sums[b, n, i] = np.log(weights.sum())
    return output, log_sums


@CHECKS.add
def attention(_):
    torch.manual_seed(1)
    q, k, v, bias = random(2, 4, 3, 8), random(2, 2, 5, 8), random(2, 2, 5, 6), random(2, 4, 3, 5)
    compressed = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
    hidden = torch.tensor([[1, 0, 0, 1, 0], [0] * 5, [1] * 5], dtype=torch.uint8)
    masks = [
        ({"sparse_mode": 2}, lambda i, j: True),
        ({"atten_mask": hidden.npu()}, lambda i, j: not hidden[i, j]),
        ({"atten_mask": hidden[None, None].npu(), "sparse_mode": 1}, lambda i, j: not hidden[i, j]),
        ({"atten_mask": compressed, "sparse_mode": 2}, lambda i, j: j <= i),
        ({"atten_mask": compressed, "sparse_mode": 3}, lambda i, j: j <= i + 2),
        (
            {"atten_mask": compressed, "sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0},
            lambda i, j: i + 1 <= j <= i + 2,
        ),
    ]
    layouts = {
        "BNSD": lambda x: x,
        "BSND": lambda x: x.transpose(1, 2),
        "BSH": lambda x: x.transpose(1, 2).flatten(2),
        "SBH": lambda x: x.transpose(1, 2).flatten(2).transpose(0, 1),
    }
    for (layout, arrange), (options, sees) in itertools.product(layouts.items(), masks):
        inputs = map(arrange, (q, k, v))
        results = torch_npu.npu_fusion_attention(*inputs, 4, layout, bias, scale=0.3, **options)
        expected, log_sums = slow_attention(*map(exact, (q, k, v)), sees, exact(bias))
        assert len(results) == 7 and results[1].shape == results[2].shape == (2, 4, 3, 8)
        assert_near(results[0], arrange(torch.from_numpy(expected)).numpy())
        assert_near((results[1] + results[2].log())[:, :, :2, 7], log_sums[:, :, :2])

    tokens = [random(7, 2, 4).requires_grad_() for _ in range(3)]
    options = {"actual_seq_qlen": (2, 2, 7), "actual_seq_kvlen": (2, 2, 7), "scale": 0.3}
    output = torch_npu.npu_fusion_attention(
        *tokens, 2, "TND", atten_mask=compressed, sparse_mode=3, **options
    )[0]
    for part in slice(0, 2), slice(2, 7):
        one = [exact(each[part]).swapaxes(0, 1)[None] for each in tokens]
        assert_near(output[part], slow_attention(*one, lambda i, j: j <= i)[0][0].swapaxes(0, 1))
    output[:2].sum().backward()
    assert all(each.grad[:2].any() and not each.grad[2:].any() for each in tokens)

    def attend(**options):
        return torch_npu.npu_fusion_attention(q, k, v, 4, "BNSD", **options)[0]

    assert not torch.equal(attend(keep_prob=0.5), attend())
    assert_refused(RuntimeError, "(2048, 2048)", attend, atten_mask=hidden.npu(), sparse_mode=3)
    assert_refused(NotCoveredError, "sparse_mode=6", attend, atten_mask=compressed, sparse_mode=6)
    assert_refused(NotCoveredError, "prefix=[1, 2]", attend, prefix=[1, 2])
    assert_refused(NotCoveredError, "with padding_mask", attend, padding_mask=compressed)


@CHECKS.add
def grouped_matmul(_):
    torch.manual_seed(2)
    x, weight, bias = random(9, 4), random(3, 4, 5), random(3, 5)
    counts, group_of_row = torch.tensor([2, 0, 5]).npu(), [0, 0, 2, 2, 2, 2, 2]
    expected = np.zeros((9, 5))
    for row, group in enumerate(group_of_row):
        expected[row] = exact(x)[row] @ exact(weight)[group] + exact(bias)[group]
    multiply, one = torch_npu.npu_grouped_matmul, {"split_item": 2, "group_type": 0}
    for weights, biases in ([weight], [bias]), (list(weight), list(bias)):
        for groups in [
            {"group_list": counts, "group_list_type": 1},
            {"group_list": counts.cumsum(0)},
            {"group_list": [2, 2, 7]},
        ]:
            (output,) = multiply([x], weights, bias=biases, **one, **groups)
            assert_near(output, expected)
    parts = list(x[:7].split([2, 0, 5]))
    for inputs, options in (parts, {"group_type": -1}), ([x], {"group_list": [2, 2, 7]}):
        outputs = multiply(inputs, list(weight), bias=list(bias), **options)
        assert [len(each) for each in outputs] == [2, 0, 5]
        assert_near(torch.cat(outputs), expected[:7])

    small_x, small_weight = ((each * 30).to(torch.int8) for each in (x, weight))
    scale, row_scale = random(3, 5) / 100, random(9) / 100
    one |= {"group_list": counts, "group_list_type": 1}
    quantized = {"scale": [scale], "per_token_scale": [row_scale], "output_dtype": torch.float16}
    (output,) = multiply([small_x], [small_weight], **one, **quantized)
    for row, group in enumerate(group_of_row):
        product = exact(small_x)[row] @ exact(small_weight)[group]
        assert_near(output[row], product * exact(scale)[group] * exact(row_scale)[row], 2e-3)

    assert_refused(RuntimeError, "within 6 rows", multiply, [x[:6]], [weight], **one)
    assert_refused(NotCoveredError, "act_type=1", multiply, [x], [weight], act_type=1, **one)
    (output,) = multiply([x], [weight.requires_grad_()], **one)
    assert_refused(NotCoveredError, "gradient of npu_grouped_matmul", output.sum().backward)


def run():
    return CHECKS.run()
