"""Asks through the official client, at its default settings, and prints what the application sees."""

import json

import openai

client = openai.OpenAI()
request = {"model": "any", "messages": [{"role": "user", "content": "What is the capital of France?"}], "seed": 1}


def whole():
    response = client.chat.completions.with_raw_response.create(**request, max_tokens=7, temperature=0)
    return {"verdict": response.headers["x-commitllm-verdict"], "text": response.parse().choices[0].message.content}


def streamed():
    chunks = list(client.chat.completions.create(**request, max_tokens=7, temperature=0, stream=True))
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return {"verdict": chunks[-1].model_extra["x-commitllm-verdict"], "text": text}


for ask in (streamed, whole):
    try:
        print(json.dumps(ask()))
    except openai.APIError as error:
        print(json.dumps({"error": error.type, "verdict": error.body["verdict"]["verdict"]}))
