//! Requests and seeded text.

use super::built;
use commitllm::math::grid::GridInput;
use commitllm::spec::Language;
use serde_json::{Value, json};

pub fn chat(text: &str, settings: Value) -> Value {
    merged(json!({"messages": [{"role": "user", "content": text}]}), settings)
}

pub fn merged(mut body: Value, settings: Value) -> Value {
    body.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    body
}

/// About `words` words of varied text, the same for the same seed.
pub fn prose(words: usize, seed: u64) -> String {
    let stock: Vec<_> =
        "the river town of a bridge was built in 1887 , and its people traded salt for wool . When winter \
        came they wrote letters about fn main() { let x = 42; } to friends in Zürich or 東京 who never answered ?"
            .split_whitespace()
            .collect();
    let mut random = Random(seed);
    let (mut text, mut at) = (Vec::new(), 0);
    for _ in 0..words {
        at = if random.below(4) == 0 { random.below(stock.len()) } else { (at + 1) % stock.len() };
        text.push(stock[at]);
    }
    text.join(" ")
}

/// The kinds of text in a soak.
pub const TEXTS: [&str; 5] = ["prose", "code", "scripts", "repeated", "random"];

/// `count` tokens of one kind. Prose and code are the engine's own documentation and source.
pub fn text_tokens(language: &Language, kind: &str, count: usize, seed: u64) -> Vec<u32> {
    let (mut random, vocabulary) = (Random(seed), language.description.shape.tokens);
    let files = |names: &[&str]| -> String {
        names.iter().map(|name| std::fs::read_to_string(built(&format!("llama.cpp/{name}"))).unwrap()).collect()
    };
    let text = match kind {
        "prose" => files(&["CONTRIBUTING.md", "SECURITY.md", "grammars/README.md", "tools/completion/README.md"]),
        "code" => files(&["src/llama-grammar.cpp", "gguf-py/gguf/gguf_reader.py"]),
        "scripts" => {
            let sentences = [
                "Река замёрзла, и лодки стоят у моста до весны. ",
                "冬天到了，河上的船都停在桥边。",
                "橋の近くで塩と羊毛を売っています。",
                "يبيع أهل المدينة الملح والصوف قرب الجسر. ",
                "सर्दियों में नदी का पानी बहुत ठंडा होता है। ",
                "Το ποτάμι περνά κάτω από την παλιά γέφυρα. ",
                "겨울에는 배가 다리 옆에 서 있습니다. ",
            ];
            let piece = |_| match sentences.get(random.below(8)) {
                Some(&sentence) => sentence.into(),
                None => unicode(6, &mut random),
            };
            (0..count / 4).map(piece).collect()
        }
        "repeated" => return vec![300 + random.below(2000) as u32; count],
        _ => return (0..count).map(|_| random.below(vocabulary) as u32).collect(),
    };
    let tokens = language.tokenizer.encode(&text);
    tokens[random.below(tokens.len() - count)..][..count].to_vec()
}

/// Seeded numbers.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = u64::from_le_bytes(blake3::hash(&self.0.to_le_bytes()).as_bytes().as_chunks().0[0]);
        self.0
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }
}

/// Characters from all of Unicode, mixed with those at which tokenizers split.
pub fn unicode(length: usize, random: &mut Random) -> String {
    let stock = [
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "'s",
        "'LL",
        "'",
        "12",
        "7",
        "the",
        "A",
        ".",
        "▁",
        "\u{a0}",
        "<|im_end|>",
        "</s>",
        "<|end|>",
        "<|eot_id|>",
    ];
    let piece = |_| match [0, 0, 0, 0x80, 0x800, 0x1_0000, 0x2_0000, 0x11_0000][random.below(8)] {
        0 => stock[random.below(stock.len())].into(),
        limit => String::from_iter(char::from_u32(1 + random.below(limit - 1) as u32)),
    };
    (0..length).map(piece).collect()
}

pub fn tools(strict: bool) -> Value {
    let city = json!({"type": "string", "description": "The city, such as Zürich or <Paris>", "maxLength": 12});
    let parameters =
        json!({"type": "object", "properties": {"city": city}, "required": ["city"], "additionalProperties": false});
    let tool = |(name, description)| json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters, "strict": strict}});
    [("get_weather", "Today's weather in a city"), ("get_time", "The time in a city")].map(tool).into_iter().collect()
}

/// An input's elements on its grid, whether it has codes or not.
pub fn elements_of(input: &GridInput) -> Vec<i64> {
    let scale = |index: usize| input.scales[index * input.scales.len() / input.codes.len()];
    let of_codes = input.codes.iter().enumerate().map(|(index, &code)| scale(index) * i64::from(code));
    of_codes.chain(input.values.iter().copied()).collect()
}
