//! One challenge, sent again and again until the provider answers it or the window ends.

use super::watch::Watch;
use crate::verifier::{Code, Outcome, Verdict, Verifier};
use crate::wire::{BundleWriter, Challenge, Exchange, Level, MIN_WINDOW};
use crate::{Error, Progress, Result};
use std::io::{BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tempfile::SpooledTempFile;

/// A provider has this long to begin an opening, and must then keep up 50 kB/s on average.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub(super) const LATE: &str = "the receipt holds, but this client was held up until its window had passed";

/// A request to send to `/v1/commitllm/open`.
#[derive(Clone)]
pub struct Attempt {
    /// Its body, which is the same each time.
    pub body: Vec<u8>,
    /// How long to wait first.
    pub delay: Duration,
    /// After how long to give up on it.
    pub timeout: Duration,
    /// The most bytes that the opening can have.
    pub size: u64,
}

/// An audit under way.
pub struct Audit {
    /// What is asked.
    pub challenge: Challenge,
    attempt: Attempt,
    open_until: u64,
    began: u64,
    watch: Arc<Watch>,
    /// Where a large opening is kept, if openings are.
    keep_in: Option<PathBuf>,
    opening: Option<SpooledTempFile>,
}

/// Copies what is read. A failure to write is the client's own, so it must not look like a missing opening.
struct Tee<'a, R> {
    source: R,
    copy: Option<&'a mut SpooledTempFile>,
    written: std::io::Result<()>,
}

impl<R: Read> Read for Tee<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.source.read(buffer)?;
        if let (Some(copy), Ok(())) = (&mut self.copy, &self.written) {
            self.written = copy.write_all(&buffer[..count]);
        }
        Ok(count)
    }
}

impl Audit {
    /// Draws a challenge for a response whose receipt holds. With a folder, the opening is kept for a bundle.
    pub fn new(verifier: &Verifier, exchange: &Exchange, level: Level, keep_in: Option<&Path>) -> Result<Self> {
        let (challenge, body) = verifier.challenge(exchange, level)?;
        let size = verifier.opening_limit(exchange, &challenge)?;
        let timeout = PATIENCE + Duration::from_secs(size / 50_000);
        Ok(Self {
            challenge,
            attempt: Attempt { body, delay: Duration::ZERO, timeout, size },
            open_until: exchange.ticket()?.1.receipt.open_until,
            began: crate::now(),
            watch: Watch::shared(),
            keep_in: keep_in.map(PathBuf::from),
            opening: None,
        })
    }

    /// What to send next.
    pub fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    /// Takes the answer to an attempt, or why none came. Gives the verdict, unless there is to be another attempt.
    pub fn answer(
        &mut self,
        verifier: &Verifier,
        exchange: &Exchange,
        answer: Result<impl Read, String>,
        progress: Progress,
    ) -> Result<Option<Verdict>> {
        self.opening = self.keep_in.as_ref().map(|folder| tempfile::spooled_tempfile_in(64 << 20, folder));
        let verdict = match answer {
            Ok(source) => {
                let mut opening = Tee {
                    source: BufReader::with_capacity(1 << 16, source),
                    copy: self.opening.as_mut(),
                    written: Ok(()),
                };
                let verdict = verifier.verify(exchange, &self.challenge, &mut opening, progress)?;
                opening.written.map_err(|error| Error::Failed(format!("cannot keep the opening: {error}")))?;
                verdict
            }
            Err(cause) => {
                verifier.check(exchange)?.overrule(Code::NoOpening, format!("the provider gave no opening: {cause}"))
            }
        };
        // What the provider did not sign may have been cut or changed on its way.
        if verdict.verdict != Outcome::Rejected || verdict.evidence {
            return Ok(Some(verdict));
        }

        let left = Duration::from_secs(self.open_until.saturating_sub(crate::now()));
        if left.is_zero() {
            let is_late = self.watch.was_held_up(self.began.max(self.open_until.saturating_sub(MIN_WINDOW)));
            return Ok(Some(if is_late {
                Verdict { message: LATE.into(), ..verifier.check(exchange)? }
            } else {
                verdict
            }));
        }
        let longest = (left / 20).clamp(Duration::from_secs(1), PATIENCE);
        self.attempt.delay = (2 * self.attempt.delay).clamp(Duration::from_millis(100), longest);
        Ok(None)
    }
}

impl<W: Write> BundleWriter<W> {
    /// Writes a whole bundle, with as much of the opening as the audit's last attempt brought.
    pub fn save(sink: W, verifier: &Verifier, exchange: &Exchange, audit: Option<&mut Audit>) -> std::io::Result<W> {
        let challenge = audit.as_ref().map(|audit| &audit.challenge);
        let mut bundle = Self::new(sink, &verifier.description().identity, exchange, challenge)?;
        if let Some(opening) = audit.and_then(|audit| audit.opening.as_mut()) {
            opening.rewind()?;
            std::io::copy(opening, &mut bundle)?;
        }
        bundle.finish()
    }
}
