//! Many clients with mixed requests, a ring that wraps, and a server that is killed. `make soak` makes it long.

use crate::support::*;
use commitllm::spec::Route;
use commitllm::verifier::Verifier;
use commitllm::wire::{Exchange, Level};
use serde_json::{Value, json};
use std::io::Read;
use std::sync::RwLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

const CLIENTS: u64 = 16;
const RING_MIB: usize = 96;

#[derive(Debug, Default)]
struct Counts {
    begun: AtomicUsize,
    audited: AtomicUsize,
    audited_late: AtomicUsize,
    released: AtomicUsize,
    untraced: AtomicUsize,
    left: AtomicUsize,
    turned_away: AtomicUsize,
    broken_by_kills: AtomicUsize,
}

struct Crowd {
    verifier: Verifier,
    /// Of the server that runs now.
    url: RwLock<String>,
    counts: Counts,
}

fn request(random: &mut Random, history: &mut Vec<u32>) -> Value {
    if history.len() > 300 || random.below(3) == 0 {
        *history = Vec::from_iter(1000..1000 + 40 * random.below(4) as u32);
    }
    history.extend((0..1 + random.below(40)).map(|_| 300 + random.below(30_000) as u32));
    let settings = match random.below(40) {
        0 => json!({"top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 2}),
        1 => json!({"max_tokens": null}),
        2..5 => json!({"n": 2 + random.below(2)}),
        5..8 => json!({"logprobs": 2}),
        8..11 => json!({"prompt": null, "messages": [{"role": "user", "content": prose(20, random.next())}]}),
        11..13 => json!({"cache_prompt": false}),
        13..20 => json!({"temperature": 0}),
        _ => json!({}),
    };
    let body = json!({"prompt": history, "max_tokens": 1 + random.below(12), "stream": random.below(2) == 0, "ignore_eos": true});
    merged(body, settings)
}

impl Crowd {
    /// Nothing, if the server was killed meanwhile.
    fn post(&self, path: &str, body: &[u8], most: u64) -> Option<(u16, Vec<u8>)> {
        let url = self.url.read().unwrap().clone();
        let (response, mut bytes) = (agent().post(url + path).send(body).ok()?, Vec::new());
        let status = response.status().as_u16();
        response.into_body().into_reader().take(most).read_to_end(&mut bytes).ok().map(|_| (status, bytes))
    }

    /// A server that answers must open.
    fn audit(&self, exchange: &Exchange, level: Level) {
        let (signed, seed) = (receipt_of(exchange), self.counts.audited.fetch_add(1, Relaxed));
        let challenge = seeded_challenge(exchange, level, seed as u64);
        let body = challenge.to_body(exchange.ticket().unwrap().0);
        let (status, opening) = std::iter::repeat_with(|| self.post(OPEN, &body, u64::MAX)).flatten().next().unwrap();
        let left = signed.receipt.open_until as i64 - commitllm::now() as i64;
        assert_eq!(status, 200, "with {left} s left: {}", String::from_utf8_lossy(&opening));
        assert_honest(&self.verifier.verify(exchange, &challenge, &opening[..], &quiet).unwrap());
    }

    fn ask(&self, body: &Value, leaves: bool) -> Option<Exchange> {
        let route = if body["prompt"].is_null() { Route::Chat } else { Route::Completion };
        let request = self.verifier.prepare(route, body.to_string().as_bytes()).unwrap();
        loop {
            match self.post(path_of(route), &request, if leaves { 50 } else { u64::MAX }) {
                Some((200, _)) if leaves => return None,
                Some((200, response)) => {
                    return Some(Exchange { route, request, response, received_at: commitllm::now() });
                }
                Some((503, _)) => _ = self.counts.turned_away.fetch_add(1, Relaxed),
                Some((status, error)) => panic!("{status}: {}", String::from_utf8_lossy(&error)),
                None => _ = self.counts.broken_by_kills.fetch_add(1, Relaxed),
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    fn client<'a>(&'a self, scope: &'a std::thread::Scope<'a, '_>, seed: u64, requests: usize) {
        let (counts, mut random, mut history) = (&self.counts, Random(seed), Vec::new());
        while counts.begun.fetch_add(1, Relaxed) < requests {
            let (body, kind) = (request(&mut random, &mut history), random.below(100));
            if kind < 12 {
                // These shift the context and reuse chunks of the cache.
                let most = if body["max_tokens"].is_null() && body["n"].is_null() { 520 } else { 4 };
                let body = merged(
                    body,
                    json!({"prompt": history[random.below(history.len())..], "max_tokens": most, "n": 1, "n_cache_reuse": 8}),
                );
                let answer = self.post(path_of(Route::Completion), body.to_string().as_bytes(), u64::MAX);
                assert!(answer.is_none_or(|(status, _)| status == 200));
                counts.untraced.fetch_add(1, Relaxed);
                continue;
            }
            let leaves = kind < 16;
            let Some(exchange) =
                self.ask(&if leaves { merged(body, json!({"stream": true, "max_tokens": 200})) } else { body }, leaves)
            else {
                counts.left.fetch_add(1, Relaxed);
                continue;
            };
            let verdict = self.verifier.check(&exchange).unwrap();
            assert_eq!(verdict.code, commitllm::verifier::Code::Ok, "{verdict:#?}");
            history.extend(&receipt_of(&exchange).receipt.choices[0].tokens);
            if kind < 22 {
                scope.spawn(move || {
                    let until = receipt_of(&exchange).receipt.open_until;
                    std::thread::sleep(Duration::from_secs((until - 6).saturating_sub(commitllm::now())));
                    self.audit(&exchange, Level::Full);
                    counts.audited_late.fetch_add(1, Relaxed);
                });
                continue;
            }
            self.audit(&exchange, if kind < 40 { Level::Full } else { Level::Routine });
            let release = exchange.response().unwrap().ticket.unwrap().release_body();
            counts.released.fetch_add(
                self.post(RELEASE, &release, u64::MAX).map_or(0, |(status, _)| usize::from(status == 200)),
                Relaxed,
            );
        }
    }
}

#[test]
fn no_honest_response_is_rejected_and_no_promise_is_broken() {
    let (requests, kills) = if std::env::var_os("SOAK").is_some() { (10_000, 20) } else { (600, 3) };
    let (model, draft, ring) = (synthetic("tiny-q8_0"), synthetic("tiny-q4_k_m"), RING_MIB.to_string());
    #[rustfmt::skip]
    let options = [
        "--commitllm-ring", &ring, "--commitllm-window", "30", "--parallel", "8", "--kv-unified", "--ctx-size", "4096",
        "--kv-unified-per-slot", "512", "--context-shift", "--cache-ram", "8", "--threads", "1", "--threads-http", "40",
        "--spec-type", "draft-simple", "--model-draft", draft.to_str().unwrap(), "--spec-draft-n-max", "2",
    ];
    let (mut server, mut verifier) = (Server::traced(&model, &options), verifier(&model));
    verifier.policy.min_context = 512;
    let (crowd, mut memory) =
        (Crowd { verifier, url: server.url.clone().into(), counts: Counts::default() }, Vec::new());
    let _server = std::thread::scope(|scope| {
        let crowd = &crowd;
        let clients: Vec<_> =
            (0..CLIENTS).map(|seed| scope.spawn(move || crowd.client(scope, seed, requests))).collect();
        let wait_for = |count: usize| {
            while crowd.counts.begun.load(Relaxed) < count && !clients.iter().any(|client| client.is_finished()) {
                std::thread::sleep(Duration::from_millis(3));
            }
        };
        // The kills fall in the first half, so that the second shows what memory does.
        for kill in 1..=kills {
            wait_for(kill * requests / 2 / kills);
            let mut url = crowd.url.write().unwrap();
            server = server.restart(&model, &options);
            url.clone_from(&server.url);
        }
        for tenth in 6..=10 {
            wait_for(tenth * requests / 10);
            memory.push(server.private_kib());
        }
        server
    });

    let layout = commitllm::replay::Layout::new(crowd.verifier.description(), commitllm::replay::Profile::GgmlCpu);
    let receipts = crowd.counts.audited.load(Relaxed);
    println!(
        "{:?}\nprivate KiB: {memory:?}; the ring has {} pages",
        crowd.counts,
        (RING_MIB << 20) / (32 * layout.compacted(crowd.verifier.description()).position_bytes())
    );
    assert!(receipts > requests / 2 && crowd.counts.audited_late.load(Relaxed) > 0);
    assert!(memory[4] < memory[1] + memory[1] / 5, "{memory:?}");
}
