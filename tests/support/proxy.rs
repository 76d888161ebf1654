//! A running `commitllm proxy`.

use super::{Daemon, Remote, commitllm};
use std::path::Path;

pub struct Proxy {
    pub daemon: Daemon,
    remote: Remote,
}

impl Proxy {
    /// It runs in a folder, which has its state and any keys that the options name.
    pub fn start(folder: &Path, upstream: &str, options: &[&str]) -> Self {
        let mut command = commitllm(&["proxy", "--upstream", upstream, "--state", "state"]);
        let certificates = Some(folder.join("authority.pem")).filter(|path| path.exists());
        let daemon = Daemon::listening(
            command.current_dir(folder).args(options).envs(certificates.map(|path| ("SSL_CERT_FILE", path))),
        );
        Self { remote: Remote::at(daemon.url()), daemon }
    }

    pub fn count(&self, result: &str) -> f64 {
        self.metric(&format!("commitllm_proxy_responses_total{{result=\"{result}\"}}"))
    }
}

impl std::ops::Deref for Proxy {
    type Target = Remote;

    fn deref(&self) -> &Remote {
        &self.remote
    }
}
