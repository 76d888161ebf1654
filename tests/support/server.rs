//! A real server, and a client for it.

use super::{built, merged, quiet, scratch, template, verifier};
use commitllm::spec::Route;
use commitllm::verifier::{Outcome, Verdict, Verifier};
use commitllm::wire::{Challenge, Exchange, Extent, Level, SignedReceipt};
use serde_json::{Value, json};
use std::io::Read;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// A llama-server on loopback, which stops when dropped.
pub struct Server {
    child: Child,
    pub url: String,
    /// Holds `log`, and `state` for `--commitllm`.
    pub folder: TempDir,
}

impl Server {
    pub fn traced(model: &Path, options: &[&str]) -> Self {
        Self::start(Command::new(built("bin/llama-server")), model, options, true).unwrap()
    }

    /// llama.cpp without the patch.
    pub fn stock(model: &Path, options: &[&str]) -> Self {
        Self::start(Command::new(built("stock-bin/llama-server")), model, options, false).unwrap()
    }

    /// `tests/engine/cheating-server.cpp`, which is honest until it is told to [cheat](Self::cheat).
    pub fn cheating(claimed: &Path, options: &[&str]) -> Self {
        Self::ready_to_cheat(Command::new(built("test-bin/cheating-server")), claimed, options).unwrap()
    }

    /// A server with an emulated GPU, or where `GPU` is set with the machine's own. Cheating keeps that from using CUDA
    /// graphs and some fusions, so an honest server on a real GPU is the ordinary one.
    pub fn on_gpu(claimed: &Path, options: &[&str], may_cheat: bool) -> Result<Self, String> {
        let is_real = std::env::var_os("GPU").is_some();
        let mut command =
            Command::new(built(if is_real && !may_cheat { "bin/llama-server" } else { "test-bin/cheating-server" }));
        command.envs((!is_real).then_some(("EMULATE_CUDA", "1")));
        Self::ready_to_cheat(command, claimed, &[&["--fit", "off", "--ctx-size", "8192"], options].concat())
    }

    fn ready_to_cheat(mut command: Command, claimed: &Path, options: &[&str]) -> Result<Self, String> {
        command.env("CHEATS", "cheats.json");
        let own = ["--parallel", "1", "--flash-attn", "on", "--commitllm-deep", "1000000"];
        Self::start(command, claimed, &[&own, options].concat(), true).inspect(|server| server.cheat(&json!([])))
    }

    /// Sets the list of cheats for the requests to come.
    pub fn cheat(&self, cheats: &Value) {
        std::fs::write(self.folder.path().join("cheats.json"), cheats.to_string()).unwrap();
    }

    /// Asks with some cheats, and without a cached prefix.
    pub fn ask_cheating(&self, verifier: &Verifier, body: &Value, cheats: &Value) -> Exchange {
        self.cheat(cheats);
        self.ask(verifier, &merged(body.clone(), json!({"cache_prompt": false})))
    }

    /// Gives the log of a server that does not come up.
    pub fn start(mut command: Command, model: &Path, options: &[&str], traced: bool) -> Result<Self, String> {
        let folder = scratch();
        let log = std::fs::File::create(folder.path().join("log")).unwrap();
        command
            .current_dir(folder.path())
            .env("TZ", "UTC")
            .arg("-m")
            .arg(model)
            .args(["--host", "127.0.0.1", "--port", "0", "--offline"])
            .args(options);
        if traced {
            command.arg("--commitllm").arg(folder.path().join("state"));
            if !options.contains(&"--commitllm-ring") {
                command.args(["--commitllm-ring", "256"]);
            }
        }
        let child = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let (mut server, start) = (Self { child, url: String::new(), folder }, Instant::now());
        while server.child.try_wait().unwrap().is_none() && start.elapsed() < Duration::from_secs(300) {
            if let Some((_, rest)) = server.log().split_once("listening on ") {
                server.url = rest.lines().next().unwrap().trim().into();
                if server.request("/health", None).0 == 200 {
                    return Ok(server);
                }
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Err(server.log())
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.folder.path().join("log")).unwrap()).into()
    }

    /// The status and body of a POST, or without a body of a GET.
    pub fn request(&self, path: &str, body: Option<&[u8]>) -> (u16, impl Read + use<>) {
        let agent: ureq::Agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let url = format!("{}{path}", self.url);
        let response = body.map_or_else(
            || agent.get(&url).call(),
            |body| agent.post(&url).content_type("application/json").send(body),
        );
        let response = response.unwrap_or_else(|error| panic!("{error}\n{}", self.log()));
        (response.status().as_u16(), response.into_body().into_reader())
    }

    pub fn post(&self, path: &str, body: &[u8]) -> (u16, Vec<u8>) {
        let ((status, mut reader), mut bytes) = (self.request(path, Some(body)), Vec::new());
        reader.read_to_end(&mut bytes).unwrap();
        (status, bytes)
    }

    pub fn post_json(&self, path: &str, body: &Value) -> (u16, Value) {
        let (status, bytes) = self.post(path, body.to_string().as_bytes());
        (status, serde_json::from_slice(&bytes).unwrap())
    }

    /// Sends a body that already has its nonce.
    pub fn send(&self, route: Route, request: Vec<u8>) -> Exchange {
        let (status, response) = self.post(path_of(route), &request);
        assert_eq!(status, 200, "{}", String::from_utf8_lossy(&response));
        Exchange { route, request, response, received_at: commitllm::now() }
    }

    pub fn ask(&self, verifier: &Verifier, body: &Value) -> Exchange {
        let route = if body["prompt"].is_null() { Route::Chat } else { Route::Completion };
        self.send(route, verifier.prepare(route, body.to_string().as_bytes()).unwrap())
    }

    pub fn open(&self, verifier: &Verifier, exchange: &Exchange, level: Level) -> (Challenge, Vec<u8>) {
        let (challenge, body) = verifier.challenge(exchange, level).unwrap();
        let (status, opening) = self.post(OPEN, &body);
        assert_eq!(status, 200, "{}", String::from_utf8_lossy(&opening));
        (challenge, opening)
    }

    pub fn audit(&self, verifier: &Verifier, exchange: &Exchange, level: Level) -> Verdict {
        self.audit_with(verifier, exchange, &verifier.challenge(exchange, level).unwrap().0)
    }

    pub fn audit_with(&self, verifier: &Verifier, exchange: &Exchange, challenge: &Challenge) -> Verdict {
        verifier.verify(exchange, challenge, self.answer(exchange, challenge), &quiet).unwrap()
    }

    pub fn answer(&self, exchange: &Exchange, challenge: &Challenge) -> impl Read + use<> {
        let token = exchange.response().unwrap().ticket.unwrap().token;
        self.request(OPEN, Some(&challenge.to_body(token))).1
    }

    /// Audits an honest response.
    #[track_caller]
    pub fn assert_verifies(&self, verifier: &Verifier, exchange: &Exchange, level: Level) -> Verdict {
        let verdict = self.audit(verifier, exchange, level);
        assert_honest(&verdict);
        verdict
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

pub const OPEN: &str = "/v1/commitllm/open";

pub fn path_of(route: Route) -> &'static str {
    if route == Route::Chat { "/v1/chat/completions" } else { "/v1/completions" }
}

/// A server with one of llama.cpp's chat templates, and a verifier that has pinned it.
pub fn with_template(model: &Path, name: &str) -> (Verifier, Server) {
    let (mut verifier, path) = (verifier(model), template(name));
    verifier.pin_template(&std::fs::read_to_string(&path).unwrap()).unwrap();
    (verifier, Server::traced(model, &["--chat-template-file", path.to_str().unwrap()]))
}

/// An honest response verifies, and uses at most half of any bound.
#[track_caller]
pub fn assert_honest(verdict: &Verdict) {
    let has_room = verdict.checks.iter().all(|report| report.bound_used <= Some(0.5));
    assert!(verdict.verdict == Outcome::Verified && has_room, "{verdict:#?}");
}

pub fn receipt_of(exchange: &Exchange) -> SignedReceipt {
    SignedReceipt::decode(&exchange.response().unwrap().ticket.unwrap().receipt).unwrap()
}

/// The size of the first choice's trace.
pub fn extent_of(exchange: &Exchange) -> Extent {
    let receipt = receipt_of(exchange).receipt;
    receipt.extent(&receipt.choices[0])
}

/// A challenge that is the same in every run.
pub fn seeded_challenge(exchange: &Exchange, level: Level, seed: u64) -> Challenge {
    let seed = blake3::hash(&seed.to_le_bytes()).into();
    Challenge { receipt: receipt_of(exchange).id, level, seed, products: true }
}

/// The body of a response that was not streamed.
pub fn body_of(exchange: &Exchange) -> Value {
    serde_json::from_slice(&exchange.response).unwrap()
}
