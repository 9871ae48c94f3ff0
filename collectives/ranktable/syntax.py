"""Parse a rank table's bytes as JSON. Comments and trailing commas are strict faults.

The standard library parses plain JSON, and RapidJSON parses JSON with comments. RapidJSON was
chosen because it is native code with wheels, shows repeated keys, limits nesting and gives the
position of an error. On a table of 65,536 ranks it takes 0.1 s, where the `json5` package would
take minutes; `pyjson5` is as fast, but hides repeated keys.
"""

import json
import re
from typing import Any

from collectives.ranktable.document import JsonObject, Node, Report

# No JSONC or JSON5 library accepts `#` comments, so they are removed first. The group matches
# strings and the other comments, in which `#` has no special meaning.
_HASH_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*+"?|//[^\n]*|/\*.*?(?:\*/|\Z))|#[^\n]*', re.DOTALL)
_RAPIDJSON_ERROR = re.compile(r"Parse error at offset (\d+): (.*?)\.?")


def read_json(data: bytes, report: Report) -> Node | None:
    """Return the top-level object, or report a fault and return None."""
    root = Node(None, "$", report)
    encoding = json.detect_encoding(data)
    if encoding == "utf-8-sig":
        root.strict_fault("starts with a byte-order mark")
    elif encoding != "utf-8":
        root.strict_fault(f"is in {encoding}, not UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        return root.fault(f"is not valid {encoding} text at byte {error.start}; save it as UTF-8")
    if not text.strip():
        return root.fault("the file is empty")
    try:
        root = Node(_parse(text, root), "$", report)
    except json.JSONDecodeError as error:
        return root.fault(f"not JSON at {_position(error)}: {error.msg}")
    except (RecursionError, ValueError):
        return root.fault("has nesting that is too deep, or a number with too many digits")
    return root if isinstance(root.value, dict) else root.fault(root.must_be("an object"))


def _parse(text: str, root: Node) -> Any:
    try:
        return json.loads(text, object_pairs_hook=JsonObject)
    except json.JSONDecodeError as error:
        position = _position(error)
    value = _parse_with_comments(text)
    root.strict_fault(
        f"has comments or trailing commas, which JSON does not allow; the first is near {position}"
    )
    return value


def _parse_with_comments(text: str) -> Any:
    import rapidjson  # few tables need it, so `hixl run` does not load it at start-up

    class Decoder(rapidjson.Decoder):
        def start_object(self) -> list[tuple[str, Any]]:
            return []  # RapidJSON fills a list with all pairs, including repeated keys

        def end_object(self, pairs: list[tuple[str, Any]]) -> JsonObject:
            return JsonObject(pairs)

    if "#" in text:
        text = _HASH_COMMENT.sub(r"\1", text)
    try:
        return Decoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(text)
    except rapidjson.JSONDecodeError as error:
        if not (match := _RAPIDJSON_ERROR.fullmatch(str(error))):
            raise
        before = text.encode()[: int(match[1])].decode(errors="ignore")  # the offset is in bytes
        raise json.JSONDecodeError(match[2], text, len(before)) from None


def _position(error: json.JSONDecodeError) -> str:
    return f"line {error.lineno}, column {error.colno}"
