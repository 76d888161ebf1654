//! What an audit found.

use super::Chances;
use super::audit::Audited;
use crate::model::Description;
use crate::wire::{FrameError, Usage};
use serde::Serialize;

/// The result, in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The receipt holds, and so does all that the audit opened.
    Verified,
    /// The provider did not do what it claims, or did not show it.
    Rejected,
    /// The response uses something that this verifier does not accept. It is no accusation.
    Unsupported,
    /// The receipt holds, which says nothing about the weights.
    Unaudited,
}

/// The stable reason for an outcome. `docs/protocol.md` gives the meaning of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "documented in the protocol")]
pub enum Code {
    Ok,
    // Unsupported:
    NoReceipt,
    Feature,
    Profile,
    Template,
    Clock,
    Context,
    // Rejected on the receipt:
    Response,
    Receipt,
    Signer,
    Nonce,
    Model,
    Prompt,
    InputSpec,
    DecodeSpec,
    OutputSpec,
    Output,
    Usage,
    Window,
    Budget,
    // Rejected on the opening:
    NoOpening,
    Opening,
    Commitment,
    Sampling,
    CellEmbedding,
    CellProduct,
    CellRounding,
    CellKv,
    CellAttention,
    CellResidual,
    Tail,
}

/// A kind of check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "see `Check::unit`")]
pub enum Check {
    Receipt,
    Prompt,
    Output,
    Sampling,
    Commitments,
    Embedding,
    Products,
    Rounding,
    Kv,
    Attention,
    Residual,
    Tail,
}

impl Check {
    const ALL: [Self; 12] = {
        use Check::*;
        [Receipt, Prompt, Output, Sampling, Commitments, Embedding, Products, Rounding, Kv, Attention, Residual, Tail]
    };

    /// What it counts.
    fn unit(self) -> &'static str {
        match self {
            Self::Receipt => "signature, nonce, specs and window",
            Self::Prompt => "prompt tokens",
            Self::Output => "tokens against text and usage",
            Self::Sampling => "draws",
            Self::Commitments => "leaves",
            Self::Embedding => "embedding rows",
            Self::Products => "matrices",
            Self::Rounding => "matmul inputs",
            Self::Kv => "K and V rows",
            Self::Attention => "KV heads' outputs",
            Self::Residual => "checkpoints",
            Self::Tail => "sets of logits",
        }
    }
}

/// How much one kind of check covered. If that is nothing, it was not run.
#[derive(Clone, Debug, Serialize)]
pub struct CheckReport {
    /// Which.
    pub check: Check,
    /// How many passed.
    pub covered: usize,
    /// Of what.
    pub unit: &'static str,
    /// The largest share of its bound that any of them used, or that the one that failed used. Exact checks have none.
    pub bound_used: Option<f64>,
}

/// The result of a check or an audit.
#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    /// The result.
    pub verdict: Outcome,
    /// Its reason.
    pub code: Code,
    /// The reason in words.
    pub message: String,
    /// The content of the first choice as it was received. Only the outcome says whether to believe it.
    pub text: String,
    /// The fields of the response that were checked, and no others, unless it is rejected or unsupported.
    pub response: Option<serde_json::Value>,
    /// In which choice the audit failed.
    pub choice: Option<usize>,
    /// At which position.
    pub position: Option<usize>,
    /// In which layer. The LM head counts as the one after the last.
    pub layer: Option<usize>,
    /// Whether the provider signed the opening that failed, so that a bundle convinces others too.
    pub evidence: bool,
    /// The audit's level.
    pub level: Option<&'static str>,
    /// The identity of the model that was expected.
    pub model: String,
    /// The numerics profile.
    pub profile: Option<&'static str>,
    /// The type of the provider's KV cache.
    pub kv_type: Option<String>,
    /// The provider's public key.
    pub signer: Option<String>,
    /// The token counts, once checked.
    pub usage: Option<Usage>,
    /// Every kind of check.
    pub checks: Vec<CheckReport>,
    /// What a verified audit could have caught.
    pub chances: Option<Chances>,
}

/// A check that failed.
#[derive(Debug)]
pub(super) struct Fault {
    pub code: Code,
    message: String,
    position: Option<usize>,
    layer: Option<usize>,
}

impl Fault {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string(), position: None, layer: None }
    }

    /// Fails unless a condition holds.
    pub fn unless(holds: bool, code: Code, message: impl ToString) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(code, message)) }
    }

    pub fn at(self, position: usize) -> Self {
        Self { position: Some(position), ..self }
    }

    pub fn in_layer(self, layer: usize) -> Self {
        Self { layer: self.layer.or(Some(layer)), ..self }
    }
}

impl From<FrameError> for Fault {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::Missing(cause) => {
                Self::new(Code::NoOpening, format!("the provider gave no complete opening: {cause}"))
            }
            FrameError::Malformed => {
                Self::new(Code::Opening, "the opening does not have the form that the challenge demands")
            }
            FrameError::Unsigned => Self::new(Code::Opening, "the opening is not signed by the receipt's signer"),
        }
    }
}

impl Verdict {
    pub(super) fn new(model: &Description) -> Self {
        Self {
            verdict: Outcome::Unaudited,
            code: Code::Ok,
            message: "the receipt matches the request and the reply; nothing was opened".into(),
            text: String::new(),
            response: None,
            choice: None,
            position: None,
            layer: None,
            evidence: false,
            level: None,
            model: hex::encode(model.identity),
            profile: None,
            kv_type: None,
            signer: None,
            usage: None,
            checks: Check::ALL
                .map(|check| CheckReport { check, covered: 0, unit: check.unit(), bound_used: None })
                .into(),
            chances: None,
        }
    }

    /// The report of one kind of check.
    pub fn report(&self, check: Check) -> &CheckReport {
        &self.checks[check as usize]
    }

    pub(super) fn passed(&mut self, check: Check, count: usize) {
        self.checks[check as usize].covered += count;
    }

    /// The one place where a bound is applied.
    pub(super) fn bounded(
        &mut self,
        check: Check,
        count: usize,
        share: f64,
        code: Code,
        what: &str,
    ) -> Result<(), Fault> {
        let used = &mut self.checks[check as usize].bound_used;
        *used = Some(used.unwrap_or(0.0).max(if share.is_finite() { share } else { f64::MAX }));
        if share <= 1.0 {
            self.passed(check, count);
            Ok(())
        } else if share.is_finite() {
            let times = if share < 1e6 { format!("{share:.1}") } else { "over a million".into() };
            Err(Fault::new(code, format!("{what} lies {times} times its error bound from the replay")))
        } else {
            Err(Fault::new(code, format!("{what} is not finite, or not a rounding of anything")))
        }
    }

    /// Makes it rejected or unsupported, for a reason that lies outside the response and its opening.
    pub fn overrule(self, code: Code, message: impl ToString) -> Self {
        Self { chances: None, ..self }.conclude(Err(Fault::new(code, message)))
    }

    /// Only a completed audit can make the outcome [`Outcome::Verified`].
    pub(super) fn conclude(self, result: Result<Option<Audited>, Fault>) -> Self {
        match result {
            Ok(None) => self,
            Ok(Some(audited)) => Self {
                verdict: Outcome::Verified,
                message: "the receipt and all that the audit opened hold".into(),
                chances: Some(audited.chances()),
                ..self
            },
            Err(Fault { code, message, position, layer }) => {
                let verdict = match code {
                    Code::NoReceipt | Code::Feature | Code::Profile | Code::Template | Code::Clock | Code::Context => {
                        Outcome::Unsupported
                    }
                    _ => Outcome::Rejected,
                };
                Self { verdict, code, message, position, layer, response: None, ..self }
            }
        }
    }
}
