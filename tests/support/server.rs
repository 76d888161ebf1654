//! A real server.

use super::{Remote, built, merged, scratch, template, verifier};
use commitllm::verifier::{Outcome, Verdict, Verifier};
use commitllm::wire::{Challenge, Exchange, Extent, Level, SignedReceipt};
use serde_json::{Value, json};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// A llama-server on loopback, which stops when dropped.
pub struct Server {
    child: Child,
    remote: Remote,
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
        // A cheat in a compact ring would only fail to open, and test no check.
        let own = ["--parallel", "1", "--flash-attn", "on", "--commitllm-deep", "1000000", "--commitllm-whole"];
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

    /// Gives the log of a server that does not come up. Without a model, it is a router.
    pub fn start(command: Command, model: &Path, options: &[&str], traced: bool) -> Result<Self, String> {
        Self::start_in(scratch(), command, model, options, traced)
    }

    fn start_in(
        folder: TempDir,
        mut command: Command,
        model: &Path,
        options: &[&str],
        traced: bool,
    ) -> Result<Self, String> {
        let log = std::fs::File::create(folder.path().join("log")).unwrap();
        command
            .current_dir(folder.path())
            .env("TZ", "UTC")
            .env("LLAMA_CACHE", folder.path())
            .args(["-m".as_ref(), model].iter().filter(|_| model != ""))
            .args(["--host", "127.0.0.1", "--port", "0", "--offline"])
            .args(options);
        if traced {
            command.arg("--commitllm").arg(folder.path().join("state"));
            if !options.contains(&"--commitllm-ring") {
                command.args(["--commitllm-ring", "256"]);
            }
        }
        let child = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let (mut server, start) = (Self { child, remote: Remote::at(String::new()), folder }, Instant::now());
        while server.child.try_wait().unwrap().is_none() && start.elapsed() < Duration::from_secs(300) {
            if let Some((_, rest)) = server.log().split_once("listening on ") {
                server.remote.url = rest.lines().next().unwrap().trim().into();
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

    pub fn kill(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }

    /// Kills it, and starts another on its directory.
    pub fn restart(mut self, model: &Path, options: &[&str]) -> Self {
        self.kill();
        let folder = std::mem::replace(&mut self.folder, scratch());
        Self::start_in(folder, Command::new(built("bin/llama-server")), model, options, true).unwrap()
    }

    /// Its memory, apart from mapped files.
    pub fn private_kib(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl std::ops::Deref for Server {
    type Target = Remote;

    fn deref(&self) -> &Remote {
        &self.remote
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("{}", Vec::from_iter(self.log().lines().rev().take(20)).join("\n"));
        }
    }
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
