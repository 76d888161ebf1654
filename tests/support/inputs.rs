//! Requests and seeded text.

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
