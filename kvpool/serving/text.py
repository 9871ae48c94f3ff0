"""Converts between text and tokens, for the HTTP server."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from hixl.errors import UsageError

_CONTEXT_TOKENS = 4  # a tokenizer may treat the start of a text differently

# Byte-level BPE writes a printable byte as its Latin-1 character, and the others from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def token_bytes(self, token: int) -> bytes:
        """Return the token's part of the text in UTF-8, or the name of a special token."""


class Bytes:
    """The toy model's tokenizer: each byte of UTF-8 is a token."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        return self.encode(
            "".join(f"{m['role']}: {m['content']}\n" for m in messages) + "assistant: "
        )

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        return bytes([token])


class HuggingFace:
    def __init__(self, name: str) -> None:
        try:
            from transformers import AutoTokenizer

            self._tokenizer: Any = AutoTokenizer.from_pretrained(name)
        except ImportError:
            raise UsageError(f"{name!r} needs transformers: pip install 'hixl[models]'") from None
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UsageError(f"cannot load the tokenizer of {name!r}: {cause}") from None

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, verbose=False))

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # there is no template, or it has refused these roles
            raise UsageError(f"the model's chat template failed: {error}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    def token_bytes(self, token: int) -> bytes:
        text = str(self._tokenizer.decode([token]))
        piece = self._tokenizer.convert_ids_to_tokens(token) or ""  # None beyond its vocabulary
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):  # SentencePiece's byte fallback
            return bytes.fromhex(match[1])
        if "\ufffd" in text and set(piece) <= _BYTE_LEVEL.keys():
            return bytes(map(_BYTE_LEVEL.__getitem__, piece))
        # SentencePiece drops the space at the start of a text.
        return (" " + text if piece.startswith("\u2581") and text[:1] != " " else text).encode()


def load_tokenizer(name: str) -> Tokenizer:
    if ":" in name:
        raise UsageError(f"{name!r} is a function, so it needs a tokenizer: see --tokenizer")
    if name.startswith(("/", "./", "../")) and not Path(name).is_dir():
        raise UsageError(f"there is no folder {name}")
    return Bytes() if name == "toy" else HuggingFace(name)


class TextStream:
    """Decodes tokens incrementally. It holds back half a character, or a possible stop string.

    Attributes:
        length: How many characters it has decoded, including those that it holds back.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.has_stopped, self.length = False, 0
        self._tokenizer, self._stops = tokenizer, [stop for stop in stops if stop]
        self._window = list(prompt[-_CONTEXT_TOKENS:])  # decoded tokens, then new ones
        self._num_read, self._pending = len(self._window), ""

    def add(self, token: int) -> str:
        self._window.append(token)
        return self._take(is_last=False)

    def finish(self) -> str:
        return "" if self.has_stopped else self._take(is_last=True)

    def _take(self, is_last: bool) -> str:
        text = self._tokenizer.decode(self._window)
        if text.endswith("\ufffd") and not is_last:
            return ""
        new = text[len(self._tokenizer.decode(self._window[: self._num_read])) :]
        self._pending += new
        self.length += len(new)
        self._window = self._window[self._num_read :] or self._window
        self._num_read, pending = len(self._window), self._pending

        if found := [at for stop in self._stops if (at := pending.find(stop)) >= 0]:
            self.has_stopped = True
            return pending[: min(found)]
        possible_stops = (
            at for at in range(len(pending)) if any(s.startswith(pending[at:]) for s in self._stops)
        )
        end = len(pending) if is_last else next(possible_stops, len(pending))
        self._pending = pending[end:]
        return pending[:end]
