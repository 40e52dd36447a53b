"""Streams two requests at once through libdespina, and aborts the second after its first words.

cargo build --release --workspace
python3 server/capi/examples/chat.py target/release/libdespina.so [SOURCE]
"""

import ctypes
import json
import queue
import sys
from ctypes import c_bool, c_char_p, c_void_p
from typing import Any

OnChunks = ctypes.CFUNCTYPE(None, c_char_p, c_void_p)
SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "new": (c_void_p, [OnChunks, c_void_p]),
    "free": (None, [c_void_p]),
    "reload": (c_bool, [c_void_p, c_char_p]),
    "unload": (c_bool, [c_void_p]),
    "reset": (c_bool, [c_void_p]),
    "chat_completion": (c_bool, [c_void_p, c_char_p, c_char_p]),
    "abort": (c_bool, [c_void_p, c_char_p]),
    "last_error": (c_char_p, [c_void_p]),
}


def open_library(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    for name, (result, arguments) in SIGNATURES.items():
        function = getattr(library, f"despina_engine_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def main(path: str, source: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    library = open_library(path)
    arrivals: queue.Queue[bytes] = queue.Queue()
    # The callback object must outlive the engine.
    callback = OnChunks(lambda text, _: arrivals.put(text))
    engine = library.despina_engine_new(callback, None)

    def call(name: str, *texts: str) -> None:
        if not getattr(library, f"despina_engine_{name}")(engine, *map(str.encode, texts)):
            raise SystemExit(library.despina_engine_last_error(engine).decode())

    def ask(request_id: str, content: str, **options: Any) -> None:
        request = {"messages": [{"role": "user", "content": content}], **options}
        call("chat_completion", json.dumps(request), request_id)

    try:
        call("reload", json.dumps({"model": source}))
        ask("question", "What is the capital of France?", temperature=0, max_tokens=12)
        ask("story", "Tell a long story.", max_tokens=400, ignore_eos=True)
        texts = {"question": "", "story": ""}
        while texts:
            for chunk in json.loads(arrivals.get()):
                name = chunk["id"]
                if not chunk["choices"]:
                    print(name, chunk["usage"]["completion_tokens"], repr(texts.pop(name)))
                    continue
                texts[name] += chunk["choices"][0]["delta"].get("content") or ""
                if name == "story" and len(texts[name]) > 10:
                    call("abort", name)
    finally:
        library.despina_engine_free(engine)


if __name__ == "__main__":
    main(*sys.argv[1:] or ["target/release/libdespina.so"])
