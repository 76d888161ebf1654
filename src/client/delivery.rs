//! How a call ends: what the application gets, and what is counted.

use crate::verifier::{Coverage, Outcome, Verdict};
use serde::Serialize;
use serde_json::{Value, json};

/// The header that a delivered response has, and the field of its last chunk.
pub const VERDICT: &str = "x-commitllm-verdict";

/// What came of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Tally {
    /// The response was audited and delivered.
    Verified,
    /// Its receipt holds, and it was delivered.
    Unaudited,
    /// The provider was caught, and is now refused.
    Rejected,
    /// The request or the response cannot be verified.
    Unsupported,
    /// The provider began a reply and did not end it. Whatever text came has no receipt.
    Aborted,
    /// The provider was caught earlier.
    Refused,
    /// The request was wrong, or the provider turned it down or could not be reached, or the client failed.
    Failed,
}

impl Tally {
    /// All of them.
    pub const ALL: [Self; 7] = {
        use Tally::*;
        [Verified, Unaudited, Rejected, Unsupported, Aborted, Refused, Failed]
    };

    /// Its name in reports.
    pub fn name(self) -> &'static str {
        ["verified", "unaudited", "rejected", "unsupported", "aborted", "refused", "failed"][self as usize]
    }
}

impl From<Outcome> for Tally {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Verified => Self::Verified,
            Outcome::Unaudited => Self::Unaudited,
            Outcome::Rejected => Self::Rejected,
            Outcome::Unsupported => Self::Unsupported,
        }
    }
}

/// The record of a call.
#[derive(Clone, Serialize)]
pub struct Report {
    /// What came of it.
    pub result: Tally,
    /// That in words.
    pub message: String,
    /// The provider's URL.
    pub provider: String,
    /// When it ended, in Unix time.
    pub time: u64,
    /// The verdict, if it came to one.
    pub verdict: Option<Verdict>,
    /// Where the bundle of a rejection is.
    pub bundle: Option<String>,
    /// What an audit opened.
    #[serde(skip)]
    pub coverage: Option<Coverage>,
}

impl Report {
    /// The report without the reply, which nobody should act on.
    pub(super) fn without_text(&self) -> Value {
        let verdict = self.verdict.clone().map(|verdict| Verdict { text: String::new(), response: None, ..verdict });
        json!(Self { verdict, coverage: None, ..self.clone() })
    }
}

/// The end of a call.
pub struct Delivery {
    /// The status for the application. Once a stream has begun, it and the headers no longer count.
    pub status: u16,
    /// Its headers.
    pub headers: Vec<(&'static str, String)>,
    /// Its body, or the rest of the stream.
    pub body: Vec<u8>,
    /// A URL and a body to POST afterwards, so that the provider can free the trace. The answer does not matter.
    pub release: Option<(String, Vec<u8>)>,
    /// For logs and metrics.
    pub report: Report,
}

impl Delivery {
    pub(super) fn new(status: u16, is_stream: bool, body: Vec<u8>, report: Report) -> Self {
        let headers = vec![("content-type", if is_stream { "text/event-stream" } else { "application/json" }.into())];
        Self { status, headers, body, release: None, report }
    }

    /// An error as OpenAI's clients read it. `evidence` is the report that it rests on.
    pub(super) fn error(status: u16, has_begun: bool, report: Report, evidence: &Value) -> Self {
        let (kind, verdict) = (format!("commitllm_{}", report.result.name()), &evidence["verdict"]);
        let error = json!({"error": {
            "message": report.message, "type": kind, "code": verdict["code"], "verdict": verdict, "bundle": evidence["bundle"],
        }});
        let body = if has_begun { super::relay::event(error) } else { error.to_string().into() };
        let mut delivery = Self::new(status, has_begun, body, report);
        // A retry would most likely go unaudited, and hide what was found.
        delivery.headers.extend((status < 500).then(|| ("x-should-retry", "false".into())));
        delivery
    }
}
