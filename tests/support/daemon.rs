//! Programs that run beside a test.

use super::{built, scratch};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

/// Waits for something that must come to hold.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never came to hold");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A port of loopback that was free just now.
pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// It is killed when dropped.
pub struct Daemon {
    child: Child,
    folder: TempDir,
}

impl Daemon {
    /// Starts a program, and waits for some words in its output.
    pub fn start(command: &mut Command, ready: &str) -> Self {
        let folder = scratch();
        let log = std::fs::File::create(folder.path().join("log")).unwrap();
        let child = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let mut daemon = Self { child, folder };
        eventually(|| daemon.log().contains(ready) || daemon.child.try_wait().unwrap().is_some());
        assert!(daemon.log().contains(ready), "{}", daemon.log());
        daemon
    }

    /// A subcommand that listens.
    pub fn listening(command: &mut Command) -> Self {
        Self::start(command.args(["--listen", "127.0.0.1:0"]), "listening on ")
    }

    /// nginx, with these directives in its `http` block.
    pub fn nginx(folder: &Path, directives: &str) -> Self {
        let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let main = "user root; daemon off; master_process off; pid nginx.pid; error_log stderr notice; events {}";
        std::fs::write(folder.join("nginx.conf"), format!("{main} http {{ access_log off; {paths} {directives} }}"))
            .unwrap();
        Self::start(
            Command::new(built("tools/sbin/nginx")).arg("-p").arg(folder).args(["-c", "nginx.conf", "-e", "stderr"]),
            "getrlimit",
        )
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.folder.path().join("log")).unwrap()).into()
    }

    pub fn signal(&self, name: &str) {
        output_of(Command::new("kill").args(["-s", name, &self.child.id().to_string()]));
    }

    pub fn url(&self) -> String {
        self.log().split_once("listening on ").unwrap().1.lines().next().unwrap().into()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            eprintln!("{}", Vec::from_iter(self.log().lines().rev().take(20)).join("\n"));
        }
    }
}

pub fn commitllm(arguments: &[&str]) -> Command {
    let mut command = Command::new(built("bin/commitllm"));
    command.args(arguments).env("NO_PROXY", "*");
    command
}

/// What a program printed. It must succeed.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [printed, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}\n{printed}\n{errors}");
    printed.into()
}

/// The blocks of one language in a page of the docs.
pub fn examples(page: &str, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(format!("docs/{page}.md")).unwrap();
    text.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split_once("```").unwrap().0.into()).collect()
}

fn with_library(mut command: Command, arguments: &[&str]) -> Command {
    command
        .args(arguments)
        .env("PKG_CONFIG_PATH", built("prefix/lib/pkgconfig"))
        .env("NO_PROXY", "*")
        .env("no_proxy", "*");
    command
}

pub fn go(arguments: &[&str]) -> Command {
    let mut command = with_library(Command::new(built("tools/bin/go")), arguments);
    command.env("CC", "cc").env("CGO_ENABLED", "1").env("GOFLAGS", "-buildvcs=false").env("GOTOOLCHAIN", "local");
    command
}

pub fn swift(arguments: &[&str]) -> Command {
    with_library(Command::new(std::path::absolute("scripts/swift.sh").unwrap()), arguments)
}

/// Builds a C program against the installed header.
pub fn compile(source: &Path, program: &Path, libraries: &[&Path]) -> PathBuf {
    let mut command = Command::new("cc");
    command.args(["-std=c11", "-g", "-Wall", "-Wextra", "-Werror", "-I"]).arg(built("prefix/include")).arg(source);
    output_of(command.args(libraries).args(["-lpthread", "-ldl", "-lm", "-o"]).arg(program));
    program.into()
}
