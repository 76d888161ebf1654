// Asks through the official client, at its default settings, and prints what the application sees.
const { OpenAI } = require("openai");

const client = new OpenAI();
const messages = [{ role: "user", content: "What is the capital of France?" }];
const request = { model: "any", messages, max_tokens: 7, temperature: 0 };

async function whole() {
  const { data, response } = await client.chat.completions.create(request).withResponse();
  return { verdict: response.headers.get("x-commitllm-verdict"), text: data.choices[0].message.content };
}

async function streamed() {
  const seen = { text: "" };
  for await (const chunk of await client.chat.completions.create({ ...request, stream: true })) {
    seen.text += chunk.choices[0].delta.content ?? "";
    seen.verdict = chunk["x-commitllm-verdict"];
  }
  return seen;
}

const show = (ask) =>
  ask()
    .catch((error) => ({ error: error.type, verdict: error.error.verdict.verdict }))
    .then((seen) => console.log(JSON.stringify(seen)));
show(streamed).then(() => show(whole));
