"""The manual's commands work with a real model: a chat's next turn is loaded from the pool."""

import json
import re
import shlex
import subprocess

from support import MODEL, ROOT, SMALL, Server, connector, in_process, require

OPTIONS = {
    **SMALL,
    "dtype": "float32",
    "kv_cache_memory_bytes": 256 << 20,
    "enable_prefix_caching": False,
}
NOTES = " ".join(f"Note {n}: the river runs to the sea." for n in range(9))
NUM_TOKENS = 160


def chat(ask):
    """Return the two answers of a chat."""
    messages = [{"role": "user", "content": f"{NOTES} Write a long story about it."}]
    messages += [{"role": "assistant", "content": ask(messages, NUM_TOKENS)}]
    return messages[-1]["content"], ask([*messages, {"role": "user", "content": "Go on."}], 12)


def without_connector():
    from vllm import LLM, SamplingParams

    def ask(messages, count):
        sampling = SamplingParams(temperature=0, max_tokens=count)
        return llm.chat(messages, sampling, use_tqdm=False)[0].outputs[0].text

    llm = LLM(MODEL, **OPTIONS)
    return chat(ask)


def main():
    def ask(messages, count):
        body = {"messages": messages, "max_tokens": count, "temperature": 0}
        with server.open("/v1/chat/completions", body) as response:
            return json.load(response)["choices"][0]["message"]["content"]

    wanted = in_process(without_connector)
    typed = re.search(r"```sh\n(.*?)\n", (ROOT / "docs/vllm-kv.md").read_text())[1]
    with subprocess.Popen(shlex.split(typed), stdout=subprocess.PIPE) as pool:
        try:
            pool.stdout.readline()
            with Server(MODEL, kv_transfer_config=connector(), **OPTIONS) as server:
                require(chat(ask) == wanted, f"the connector changes no answer: {wanted[1]!r}")
                loaded = server.metric("external_prefix_cache_hits_total")
                require(loaded == 256, f"the second turn loads {loaded:g} tokens, answer included")
        finally:
            pool.terminate()


if __name__ == "__main__":
    main()
