//! A provider that holds the signing key, and so can alter an honest response, receipt or opening.

use super::*;
use base64::prelude::{BASE64_STANDARD, Engine};
use commitllm::spec::{Request, Route};
use commitllm::verifier::{Code, Outcome, Verdict, Verifier};
use commitllm::wire::envelope::Kind;
use commitllm::wire::{Challenge, Exchange, FrameWriter, Level, Receipt, SignedReceipt, Specs};
use ed25519_dalek::SigningKey;

/// A change to something that was honest.
pub type Edit<'a, T> = &'a dyn Fn(&mut T);

pub struct Forger {
    pub server: Server,
    pub verifier: Verifier,
    pub key: SigningKey,
}

impl Forger {
    pub fn new(model: &std::path::Path, options: &[&str]) -> Self {
        Self::of(verifier(model), Server::traced(model, options))
    }

    pub fn cheating(claimed: &std::path::Path, options: &[&str]) -> Self {
        Self::of(verifier(claimed), Server::cheating(claimed, options))
    }

    pub fn on_gpu(claimed: &std::path::Path, options: &[&str], may_cheat: bool) -> Self {
        let mut verifier = verifier(claimed);
        verifier.policy.allowed_profile = commitllm::replay::Profile::GgmlCuda;
        Self::of(verifier, Server::on_gpu(claimed, options, may_cheat).unwrap_or_else(|log| panic!("{log}")))
    }

    pub fn with_template(name: &str) -> Self {
        let (verifier, server) = with_template(&smollm2("q8_0"), name);
        Self::of(verifier, server)
    }

    fn of(verifier: Verifier, server: Server) -> Self {
        let file = std::fs::read(server.folder.path().join("state/signing.key")).unwrap();
        let key =
            SigningKey::from_bytes(&Kind::SigningKey.decode(Kind::SigningKey.check_file(&file).unwrap()).unwrap());
        Self { server, verifier, key }
    }

    /// Alters a receipt and signs it again.
    pub fn receipt(&self, exchange: &Exchange, alter: impl FnOnce(&mut Receipt)) -> Exchange {
        let signed = exchange.response().unwrap().ticket.unwrap().receipt;
        let mut receipt = SignedReceipt::decode(&signed).unwrap().receipt;
        alter(&mut receipt);
        replaced(exchange, &BASE64_STANDARD.encode(signed), &BASE64_STANDARD.encode(receipt.sign(&self.key).1))
    }

    /// Serves an altered request in place of the client's.
    pub fn request(&self, body: &Value, alter: impl FnOnce(&mut Value)) -> Exchange {
        let request = self.verifier.prepare(Route::Chat, body.to_string().as_bytes()).unwrap();
        let mut served: Value = serde_json::from_slice(&request).unwrap();
        alter(&mut served);
        Exchange { request, ..self.server.send(Route::Chat, served.to_string().into()) }
    }

    /// Signs some frames as the answer to a challenge.
    pub fn opening(&self, challenge: &Challenge, frames: &[Vec<u8>]) -> Vec<u8> {
        let mut writer = FrameWriter::new(challenge);
        for frame in frames {
            writer.frame(frame);
        }
        writer.sign(&self.key);
        writer.bytes
    }

    /// The verdict on some frames, signed.
    pub fn verdict(&self, exchange: &Exchange, challenge: &Challenge, frames: &[Vec<u8>]) -> Verdict {
        self.verifier.verify(exchange, challenge, &self.opening(challenge, frames)[..], &quiet).unwrap()
    }

    /// Claims in a receipt the specs that the client's request has.
    pub fn with_specs_of_request(&self, exchange: &Exchange) -> Exchange {
        let request = Request::parse(exchange.route, &exchange.request, self.verifier.description()).unwrap();
        let job = self.verifier.language().resolve(&request, request.date.unwrap()).unwrap();
        self.receipt(exchange, |receipt| {
            let specs = Specs {
                input: job.input,
                decode: job.decode,
                output: job.output,
                ..serde_json::from_str(&receipt.specs).unwrap()
            };
            receipt.specs = serde_json::to_string(&specs).unwrap();
        })
    }

    /// Answers the audit of a forged receipt with the trace of the one that it was made from.
    pub fn audit_as(&self, served: &Exchange, forged: &Exchange, level: Level) -> Verdict {
        let (challenge, opening) = self.server.open(&self.verifier, served, level);
        let challenge = Challenge { receipt: self.verifier.challenge(forged, level).unwrap().0.receipt, ..challenge };
        self.verdict(forged, &challenge, &frames_of(&opening))
    }

    #[track_caller]
    pub fn assert_code(&self, exchange: &Exchange, outcome: Outcome, code: Code) {
        let verdict = self.verifier.check(exchange).unwrap();
        assert_eq!((verdict.verdict, verdict.code), (outcome, code), "{}", verdict.message);
    }
}

#[track_caller]
pub fn assert_caught(verdict: &Verdict, code: Code, layer: Option<usize>, cheat: &str) {
    let found = (verdict.verdict, verdict.code, verdict.layer, verdict.evidence);
    assert_eq!(found, (Outcome::Rejected, code, layer, true), "{cheat}: {}", verdict.message);
}

/// A response with some of its text replaced.
#[track_caller]
pub fn replaced(exchange: &Exchange, old: &str, new: &str) -> Exchange {
    let text = str::from_utf8(&exchange.response).unwrap();
    assert!(text.contains(old), "{old} is not in {text}");
    Exchange { response: text.replacen(old, new, 1).into(), ..exchange.clone() }
}

pub fn frames_of(mut opening: &[u8]) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    while let Some((frame, rest)) = opening[4..].split_at_checked(u32::from_le_bytes(opening.as_chunks().0[0]) as usize)
    {
        frames.push(frame.to_vec());
        opening = rest;
    }
    frames
}
