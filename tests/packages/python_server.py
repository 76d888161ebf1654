"""Audits llama-cpp-python's server deeply, through the proxy: python_server.py COMMITLLM URL PORT"""

import subprocess
import sys

import openai

command, url, port = sys.argv[1:]
options = ["--upstream", url, "--key", "key", "--listen", port, "--state", "proxy", "--audit-rate", "1"]
with subprocess.Popen([command, "proxy", *options, "--audit", "deep"], stderr=subprocess.PIPE) as proxy:
    try:
        assert b"listening" in proxy.stderr.readline()
        audited, plain = (openai.OpenAI(base_url=f"{to}/v1", api_key="-") for to in (f"http://127.0.0.1:{port}", url))
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        request = {"model": "any", "messages": messages, "max_tokens": 7, "temperature": 0}
        # The second reuses the first one's prefix. The third must not reuse what the untraced request left.
        for client, n in ((audited, 1), (audited, 2), (plain, 1), (audited, 1)):
            reply = client.chat.completions.create(**request, n=n)
            assert [choice.message.content for choice in reply.choices] == ["The capital of France is Paris."] * n
            assert reply.model_extra.get("x-commitllm-verdict") == ("verified" if client is audited else None)
        with audited.completions.create(model="any", prompt="Once", max_tokens=500, stream=True) as stream:
            next(stream)
        chunks = list(audited.completions.create(model="any", prompt="Once upon", max_tokens=9, stream=True))
        assert len(chunks) > 2 and chunks[-1].model_extra["x-commitllm-verdict"] == "verified"
        print("verified")
    finally:
        proxy.kill()
