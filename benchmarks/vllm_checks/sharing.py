"""`vllm serve` processes share KV by hand-over and through the pool, and survive failures."""

import json
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager
from urllib.error import HTTPError

import psutil
from support import (
    TINY,
    Server,
    connector,
    eventually,
    generate,
    in_process,
    require,
    run_chosen,
    save_model,
    tokens,
    two_hosts,
)

import kvpool

LEASE_S, TIMEOUT_S = 5, 3
ENV = {"VLLM_SERVER_DEV_MODE": "1", "HIXL_VLLM": "1"}
TO_PREFILL = {  # what vLLM's own proxy sends
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]),
}


def prompt(number, length=300):
    return [number, *(7 * n % 500 for n in range(1, length))]


def plain_tokens(folder, model, requests):
    """Save a model, and return what vLLM without the connector generates for each request."""
    from vllm import LLM

    save_model(folder, **model)
    llm = LLM(folder, **TINY, enable_prefix_caching=False)
    return [tokens(generate(llm, *request)) for request in requests]


def measured(server, source, *args, **more):
    """Return a completion's tokens, and how many tokens vLLM's metrics credit to `source`."""

    def count():
        return server.metric("prompt_tokens_cached_by_source_total", f'source="{source}"')

    before, (generated, _) = count(), server.complete(*args, **more)
    return generated, round(count() - before)


def offer(prefill, tokens):
    return prefill.complete(tokens, 1, kv_transfer_params=TO_PREFILL)[1]


def handed_over(prefill, decode, tokens):
    return measured(decode, "p2p", tokens, kv_transfer_params=offer(prefill, tokens))


def are_free(*servers, within_s=LEASE_S / 2):
    """vLLM refuses to reset its prefix cache while a block is in use."""

    def is_reset(server):
        return json.load(server.open("/reset_prefix_cache", {}))["success"]

    return eventually(lambda: all(map(is_reset, servers)), within_s)


@contextmanager
def serving(folder, *differences, **extra):
    """Start a server for each set of further options. None has any KV in its own cache at first."""
    config = connector(lease_s=LEASE_S, timeout_s=TIMEOUT_S, **extra)
    with ExitStack() as stack:
        yield [
            stack.enter_context(Server(folder, ENV, kv_transfer_config=config, **TINY | each))
            for each in differences
        ]


def handover(folder):
    lengths = 300, 128, 129, 2
    requests = [[prompt(n, length)] for n, length in enumerate(lengths)] + [[prompt(9)]]
    *wanted, ninth = in_process(plain_tokens, folder, {}, requests)
    with serving(folder, {}, {"tensor_parallel_size": 2}, pool=None) as (one, two):
        for prefill, decode, sizes in (one, two, "1 to 2"), (two, one, "2 to 1"):
            got = [handed_over(prefill, decode, tokens) for (tokens,) in requests[:-1]]
            is_right = got == [(each, n - 1) for each, n in zip(wanted, lengths, strict=True)]
            require(is_right, f"TP {sizes}: decode pulls all but a prompt's last token: {got}")
            require(are_free(one, two), "both sides then free their blocks")

        two.complete(prompt(9, 200))
        got = handed_over(one, two, prompt(9))
        require(got == (ninth, 299 - 128), "it pulls only what its own cache lacks")
        require(are_free(one, two), "both sides then free their blocks")

        def decode_ninth(params):
            return measured(two, "p2p", prompt(9), kv_transfer_params=params)[0]

        require(decode_ninth(offer(one, prompt(8))) == ninth, "another prompt's offer is declined")
        require(are_free(one, two), "which frees its blocks")
        try:
            two.complete(prompt(9), 10**6, kv_transfer_params=offer(one, prompt(9)))
        except HTTPError:
            require(are_free(one, two), "a request that decode aborts frees the blocks on both")
        else:
            require(False, "vLLM refuses too many tokens")

        long = {"max_tokens": 700, "ignore_eos": True, "stream": True, "return_token_ids": True}
        body = {"prompt": prompt(9), "kv_transfer_params": TO_PREFILL, **long}
        with one.open("/v1/completions", body) as response:
            response.readline()
        require(are_free(one), "so does a request that prefill aborts after its first token")

        late = offer(one, prompt(9))
        require(not are_free(one, within_s=0), "control: an open offer holds its blocks")
        require(are_free(one, within_s=2 * LEASE_S), "an offer that nobody claims expires")
        for what, params in {
            "an expired offer": late,
            "a damaged offer": {**late, "hixl": {**late["hixl"], "holders": [["AAAA"]]}},
            "nonsense": {**late, "hixl": 5},
        }.items():
            require(decode_ninth(params) == ninth and are_free(two), f"after {what}, it recomputes")

        orphaned = offer(one, prompt(9))
        for process in one.processes():
            process.kill()
        is_right = decode_ninth(orphaned) == ninth and are_free(two)
        require(is_right, "after the prefill instance has died, it recomputes")


def pool(folder):
    requests = [[prompt(0, 100), 200], [prompt(1)], [prompt(2)], [prompt(3)]]
    answer, *wanted = in_process(plain_tokens, folder, {}, requests)
    command = ["hixl", "pool", "serve", "--capacity", "64M"]
    with psutil.Popen(command, stdout=subprocess.PIPE) as process, ExitStack() as stack:
        stack.callback(process.kill)
        process.stdout.readline()
        one, two = stack.enter_context(serving(folder, {}, {"tensor_parallel_size": 2}))
        require(one.complete(prompt(0, 100), 200)[0] == answer, "saving changes no token")
        got = measured(two, "host", prompt(0, 100) + answer[:192])
        require(got == (answer[192:], 256), "a next turn at TP 2 loads what TP 1 has generated")
        two.complete(prompt(1), 1)
        got = measured(one, "host", prompt(1))
        require(got == (wanted[0], 299), "TP 1 loads from TP 2, with the last partial block")
        require(one.metric("external_prefix_cache_hits_total") == 299, "vLLM's metrics count it")

        process.send_signal(signal.SIGSTOP)
        one.complete(prompt(4))
        since, got = time.monotonic(), one.complete(prompt(2))[0]
        seconds = time.monotonic() - since
        is_right = got == wanted[1] and seconds < TIMEOUT_S
        require(is_right, f"a stopped pool is passed over after one timeout: {seconds:.2f} s")
        process.send_signal(signal.SIGCONT)
        two.complete(prompt(3), 1)
        time.sleep(1)
        require(measured(one, "host", prompt(3)) == (wanted[2], 299), "and used when it resumes")


def hosts(folder):
    """The prefill instance is on another host than the decode instance and the pool."""
    *pooled, pulled = in_process(plain_tokens, folder, {}, [[prompt(n)] for n in range(3)])
    tenants = {"chat": kvpool.Tenant(quota_bytes=1 << 27)}
    with ExitStack() as stack:
        near, far = stack.enter_context(two_hosts())
        shared = stack.enter_context(kvpool.Pool(1 << 28, listen=f"{near.ip}:0", tenants=tenants))

        def serve(host, address):
            config = connector(pool=address, tenant="chat", listen=host.ip)
            return stack.enter_context(Server(folder, ENV, host, kv_transfer_config=config, **TINY))

        prefill, decode = serve(far, shared.network_address), serve(near, shared.address)
        for number, (saver, loader) in enumerate([(prefill, decode), (decode, prefill)]):
            saver.complete(prompt(number), 1)
            got = measured(loader, "host", prompt(number))
            require(got == (pooled[number], 299), "an instance loads what another host has saved")
        used = {name for name, each in shared.stats()["tenants"].items() if each["used_bytes"]}
        require(used == {"chat"}, "only their tenant has values")
        is_right = handed_over(prefill, decode, prompt(2)) == (pulled, 299)
        require(is_right and are_free(prefill, decode), "decode pulls from another host")


def check_model(folder, what, model, lengths, loaded, **options):
    """A prompt of each length is handed over. The first one is also loaded from the pool."""
    requests = [[prompt(n, length)] for n, length in enumerate([lengths[0], *lengths])]
    pooled, *wanted = in_process(plain_tokens, folder, model, requests)
    with (
        kvpool.Pool(1 << 28) as shared,
        serving(folder, options, options, pool=shared.address) as (prefill, decode),
    ):
        prefill.complete(*requests[0], 1)
        got = measured(decode, "host", *requests[0])
        require(got == (pooled, loaded), f"{what}: {got[1]} tokens come from the pool")
        got = [handed_over(prefill, decode, tokens) for (tokens,) in requests[1:]]
        is_right = got == [(each, n - 1) for each, n in zip(wanted, lengths, strict=True)]
        require(is_right and are_free(prefill, decode), f"{what}: hand-overs pull {got}")


def pipeline(folder):
    check_model(folder, "two pipeline stages", {}, [400, 129], 399, pipeline_parallel_size=2)


def sliding(folder):
    # With 191 tokens, the prompt's last token moves the window out of a block.
    model = {"model_type": "mistral", "sliding_window": 64}
    check_model(folder, "sliding windows only", model, [400, 191, 192], 399)


def sliding_and_full(folder):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    model = {"model_type": "gemma3_text", "head_dim": 64, "sliding_window": 64}
    model |= {"layer_types": kinds, "num_hidden_layers": 3, "tie_word_embeddings": False}
    check_model(folder, "sliding and full layers", model, [400, 191, 192], 399)


def recurrent(folder):
    model = {
        "model_type": "lfm2",
        "conv_dim": 128,
        "block_dim": 128,
        "layer_types": ["conv", "full_attention"],
    }
    check_model(
        folder,
        "recurrent and full layers",
        model | {"tie_word_embeddings": False},
        [400, 128, 129],
        384,
        enable_prefix_caching=True,
    )


if __name__ == "__main__":
    run_chosen(handover, pool, hosts, pipeline, sliding, sliding_and_full, recurrent)
