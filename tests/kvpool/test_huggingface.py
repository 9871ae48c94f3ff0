"""A `transformers` model gives the logits that it gives alone, or is refused with the reason."""

import itertools
import os

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hixl
from hixl.weights import Publisher, attach
from kvpool import PagedCache
from kvpool.serving import Step, load_model
from tests.kvpool.models import in_threads
from tests.support import eventually

pytestmark = pytest.mark.xdist_group("real model")  # so only one process imports the models' code

SIZES = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"num_key_value_heads": 2, "intermediate_size": 32, "head_dim": 8}
LONG_ROPE = {"short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}


def saved(folder, family, seed=0, **settings):
    torch.manual_seed(seed)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, **SIZES, **tokens, **settings, initializer_range=0.3
    )
    (module := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return module.eval()


def prompt(seed, length):
    return np.random.default_rng(seed).integers(3, 256, length).tolist()


@torch.inference_mode()
def logits_alone(module, tokens):
    return module(torch.tensor([tokens]), use_cache=False).logits[0, -1].numpy()


def generate(module, tokens, count):
    answer = []
    for _ in range(count):
        answer.append(int(logits_alone(module, tokens + answer).argmax()))
    return answer


def serving(folder, roles, **options):
    return in_threads({role: load_model(str(folder)) for role in roles}, **options)


@pytest.mark.parametrize(
    ("family", "settings", "max_tokens"),
    [
        ("gpt2", {"n_positions": 70}, 70),
        ("qwen2", {**LLAMA, "max_position_embeddings": 70}, 70),
        ("falcon", {"max_position_embeddings": 70}, 70),  # one KV head
        ("mistral", {**LLAMA, "sliding_window": 40}, 40),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 40}, 40),
        (
            "llama",
            {"max_position_embeddings": 40, "rope_scaling": {"type": "dynamic", "factor": 4.0}},
            40,
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_model_is_right_up_to_its_longest_sequence(tmp_path, family, settings, max_tokens):
    module, model = saved(tmp_path, family, **settings), load_model(str(tmp_path))
    assert model.max_tokens == max_tokens
    assert model.accepts_any_steps == model.is_reentrant == (family not in ("falcon", "gpt_neo"))
    cache, prompts = PagedCache(model.spec, 10), [prompt(0, max_tokens), prompt(1, 7)]
    tables, written = [cache.allocate(5) for _ in prompts], []
    for tokens, blocks in zip(prompts, tables, strict=True):
        for start, stop in ((0, 3), (3, len(tokens) - 1)):
            model.forward(cache, [Step(tokens[start:stop], start, blocks)], lambda _: None)
    steps = [Step(p[-1:], len(p) - 1, blocks) for p, blocks in zip(prompts, tables, strict=True)]
    expected = [logits_alone(module, each) for each in prompts]
    assert np.allclose(model.forward(cache, steps, written.append), expected, atol=1e-3)
    assert written == [0, 1]


@pytest.mark.parametrize(
    ("roles", "hand_over"), [(["both"], "pull"), (["prefill", "decode"], "push")], ids=str
)
def test_long_rope_depends_on_no_other_request(tmp_path, roles, hand_over):
    lengths = {"max_position_embeddings": 256, "original_max_position_embeddings": 64}
    rope = {"type": "longrope", **LONG_ROPE}
    module = saved(tmp_path, "phi3", intermediate_size=32, rope_scaling=rope, **lengths)
    # They share their prefixes. One answer passes 64 tokens, and two prompts end on either side.
    prompts = [prompt(0, 100)[:length] for length in (40, 100, 60, 64, 65)]
    expected = [generate(module, each, 8) for each in prompts]
    with serving(tmp_path, roles) as router:
        router.hand_over = hand_over
        assert [router.submit(each, 8, stop_tokens=()).result() for each in prompts] == expected
        requests = [router.submit(each, 8, stop_tokens=()) for each in prompts]
        assert [each.result() for each in requests] == expected
        assert [each.num_recomputations for each in requests] == [0, 0, 1, 1, 0]
        assert requests[0].cached_tokens == 32 and requests[1].cached_tokens == 96


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", LLAMA), ("falcon", {})], ids=["packed", "padded"]
)
def test_prompts_are_scored_beside_answers_and_published_weights_are_loaded(
    tmp_path, family, settings
):
    module, name = saved(tmp_path, family, **settings), f"weights of {tmp_path}"[-60:]
    newer = saved(tmp_path / "newer", family, seed=1, **settings).bfloat16()
    prompts = [prompt(seed, length) for seed, length in enumerate((45, 3, 20))]
    with serving(tmp_path, ["both"], chunk_tokens=16, weights=name) as router:
        requests = [router.submit(p, 4, stop_tokens=(), prompt_logprobs=0) for p in prompts]
        assert [each.result() for each in requests] == [generate(module, p, 4) for p in prompts]
        with torch.inference_mode():
            logprobs = module(torch.tensor(prompts[:1])).logits[0].log_softmax(-1)
        expected = logprobs[range(44), prompts[0][1:]]
        assert np.allclose([it.logprob for it in requests[0].prompt_logprobs], expected, atol=1e-3)

        with Publisher(name) as publisher:
            publisher.publish(newer)
            module.load_state_dict(newer.state_dict())
            expected = generate(module, prompts[0], 4)
            assert expected != requests[0].tokens
            eventually(lambda: router.submit(prompts[0], 4, stop_tokens=()).result() == expected)


@pytest.mark.slow
def test_a_conversion_that_fails_leaves_all_the_old_weights(tmp_path, monkeypatch):
    name, to, calls = f"weights of {tmp_path}"[-60:], torch.Tensor.to, itertools.count()
    old, model = saved(tmp_path, "llama").state_dict(), load_model(str(tmp_path))
    with Publisher(name) as publisher, monkeypatch.context() as patch:
        publisher.publish(saved(tmp_path / "newer", "llama", seed=1).bfloat16())
        patch.setattr(torch.Tensor, "to", lambda *given: to(*given) if next(calls) < 3 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.load_weights(attach(name))
    torch.testing.assert_close(model.module.state_dict(), old, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("bloom", {}, "no max_position_embeddings"),
        ("mamba", {}, "linear_attention layers"),
        ("roberta", {"is_decoder": True}, "its logits change with the batch"),
        ("openai-gpt", {}, "does not run on a paged cache"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_model_that_cannot_be_served_is_refused(tmp_path, family, settings, cause):
    saved(tmp_path, family, **settings)
    with pytest.raises(hixl.UsageError, match=rf"cannot serve .* \({family}\): .*{cause}"):
        load_model(str(tmp_path))


def test_an_incomplete_or_damaged_checkpoint_is_refused(tmp_path):
    saved(tmp_path, "llama", **LLAMA)
    tensors = load_file(path := tmp_path / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(hixl.UsageError, match=r"lack 1 tensor.*model\.norm\.weight"):
        load_model(str(tmp_path))
    os.truncate(path, 100)
    with pytest.raises(hixl.UsageError, match="cannot load the model"):
        load_model(str(tmp_path))


def test_a_folders_version_follows_its_contents_and_not_its_times(tmp_path):
    def version(seed, time_s, **settings):
        saved(tmp_path, "llama", seed, **LLAMA, **settings)
        for path in tmp_path.iterdir():
            os.utime(path, (time_s, time_s))
        return load_model(str(tmp_path)).weight_version

    first = version(0, 1)
    assert version(0, 2) == first
    assert first not in (version(1, 1), version(0, 1, rms_norm_eps=0.1))
