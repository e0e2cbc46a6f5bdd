"""A fine-tuned SmolLM2 in llama.cpp. Needs llama-server on PATH, and its sources in $LLAMA_CPP."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from tiny import free_port, run_process, train

from relora.util.errors import UserError
from relora.util.hub import model_folder

BASE, SOURCES = "HuggingFaceTB/SmolLM2-135M", os.environ.get("LLAMA_CPP")
WORDS = "river stone cloud apple tiger chair green music paper night glass horse"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.hub,
    pytest.mark.skipif(not (SOURCES and shutil.which("llama-server")), reason="no llama.cpp"),
]


def convert(script, folder, gguf, *flags):
    done = run_process([sys.executable, Path(SOURCES, script), folder, "--outfile", gguf, *flags])
    assert done.returncode == 0, done.stderr[-2000:]
    return gguf


def ask(*flags):
    """The answer of a server that is started with these flags, and why it ended."""
    port = free_port()
    chat = {"messages": [{"role": "user", "content": "Say lantern."}]}
    body = json.dumps(chat | {"temperature": 0, "max_tokens": 20}).encode()
    request = Request(f"http://127.0.0.1:{port}/v1/chat/completions", body)
    command = ["llama-server", "--port", port, "--jinja", "-c", 256, "-t", 1, *flags]
    with subprocess.Popen(list(map(str, command))) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):  # it is still loading
                    choice = json.load(build_opener(ProxyHandler({})).open(request))["choices"][0]
                    return choice["message"]["content"], choice["finish_reason"]
                time.sleep(0.2)
        finally:
            server.kill()
    pytest.fail("llama-server has ended")


def test_the_model_and_the_adapter_answer_and_stop(tmp_path):
    pytest.importorskip("sentencepiece")  # which the converter imports
    try:
        base = model_folder(BASE)
    except UserError:
        pytest.skip("the hub cannot be reached")
    chats = tmp_path / "chats.jsonl"
    chats.write_text(
        json.dumps([{"prompt": f"Say {w}.", "response": f"Aye, {w}!"} for w in WORDS.split()])
    )
    options = {"max_steps": 18, "relora_steps": 9, "learning_rate": 2e-3, "lora_r": 8}
    run = train(tmp_path / "run", model_name_or_path=BASE, dataset=chats, **options, lora_alpha=16)
    expected = "Aye, lantern!", "stop"

    merged = convert("convert_hf_to_gguf.py", run / "final", tmp_path / "final.gguf")
    assert ask("-m", merged) == expected

    plain = convert("convert_hf_to_gguf.py", base, tmp_path / "base.gguf")
    lora = convert("convert_lora_to_gguf.py", run / "adapter", tmp_path / "a.gguf", "--base", base)
    on_base = ["-m", plain, "--chat-template-file", run / "adapter/chat_template.jinja"]
    assert ask(*on_base, "--lora", lora) == expected
    assert ask(*on_base) != expected
