//! One request of an application, from its nonce to its delivery.

use super::audit::LATE;
use super::relay::{self, Relay};
use super::watch::Watch;
use super::{Attempt, Audit, Client, Delivery, Endpoint, Report, Tally, VERDICT};
use crate::error::{brief, require};
use crate::spec::{Request, Route};
use crate::verifier::{Code, Outcome, Verdict, Verifier};
use crate::wire::{BundleWriter, Exchange, Level, ReceiptId, ResponseReader};
use crate::{Error, Result};
use serde_json::Value;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The status of an error that has a verdict in it. No SDK retries it.
const UNPROCESSABLE: u16 = 422;

/// What the caller does next. Each request carries the application's own headers, and follows no redirect.
pub enum Action {
    /// The request generates nothing: pass it on as it is. The call is over.
    Pass,
    /// POST the body to the application's URL. Report with [`Call::head`], [`Call::feed`] and [`Call::end`].
    Send(Vec<u8>),
    /// POST to this URL, and report with [`Call::opening`]. Go on even if the application has left: an audit that a
    /// provider can outwait catches nobody.
    Audit(String, Attempt),
    /// Answer the application. The call is over.
    Deliver(Box<Delivery>),
}

/// A request under way. Dropping it accuses nobody.
pub struct Call {
    client: Arc<Client>,
    endpoint: Endpoint,
    verifier: Arc<Verifier>,
    exchange: Exchange,
    /// The response's status, once it has one.
    status: Option<u16>,
    /// If the request asks for a stream.
    relay: Option<Relay>,
    /// Whether the application has had a stream's headers.
    has_begun: bool,
    audit: Option<(Audit, Arc<AtomicU64>)>,
    began: u64,
    watch: Arc<Watch>,
}

impl Client {
    /// Begins a call with an application's request. Only [`Action::Send`] comes with a call to go on with.
    pub fn call(self: &Arc<Self>, method: &str, url: &str, body: &[u8]) -> (Action, Option<Call>) {
        let early = |provider: &str, error: Error| {
            let report = Report::new(provider, Tally::Failed, error.to_string());
            (Delivery::error(error.status(), false, report, &Value::Null).into(), None)
        };
        let endpoint = match Endpoint::parse(url) {
            Ok(endpoint) => endpoint,
            Err(error) => return early("", error),
        };
        let route = match (method, endpoint.route) {
            ("GET", None) if endpoint.lists_models => return (Action::Pass, None),
            ("POST", Some(route)) => route,
            _ => {
                let message = "this route cannot be verified; POST /v1/chat/completions and /v1/completions can";
                return early(&endpoint.base, Error::NotFound(message.into()));
            }
        };
        let provider = endpoint.base.clone();
        Call::begin(self, endpoint, route, body).unwrap_or_else(|error| early(&provider, error))
    }
}

impl From<Delivery> for Action {
    fn from(delivery: Delivery) -> Self {
        Self::Deliver(delivery.into())
    }
}

impl Report {
    fn new(provider: &str, result: Tally, message: String) -> Self {
        Self {
            result,
            message,
            provider: provider.into(),
            time: crate::now(),
            verdict: None,
            bundle: None,
            coverage: None,
        }
    }
}

impl Call {
    fn begin(client: &Arc<Client>, endpoint: Endpoint, route: Route, body: &[u8]) -> Result<(Action, Option<Self>)> {
        let (model, stream) = Request::model_and_stream(body)?;
        let mut call = Self {
            client: client.clone(),
            endpoint,
            verifier: client.verifier_for(&model)?,
            exchange: Exchange { route, request: Vec::new(), response: Vec::new(), received_at: 0 },
            status: None,
            relay: stream.then(|| Relay::new(route, client.settings.hold)),
            has_begun: false,
            audit: None,
            began: crate::now(),
            watch: Watch::shared(),
        };
        if let Some(refused) = call.refused()? {
            return Ok((refused, None));
        }
        match call.verifier.prepare(route, body) {
            Ok(request) => call.exchange.request = request,
            Err(error @ Error::Unsupported(_)) => {
                return Ok((call.conclude(call.verifier.refusal(Code::Feature, error))?, None));
            }
            Err(error) => return Err(error),
        }
        Ok((Action::Send(call.exchange.request.clone()), Some(call)))
    }

    /// Takes the response's status. Returns whether the application is to get status 200 and `text/event-stream` now.
    pub fn head(&mut self, status: u16) -> bool {
        self.status = Some(status);
        self.has_begun = status == 200 && self.relay.is_some() && !self.client.settings.hold;
        self.has_begun
    }

    /// Takes more of the response, and returns what to pass on now, or nothing if no more of it is wanted. Read it as
    /// fast as it comes, however slow the application is, since the window runs meanwhile.
    pub fn feed(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        let (response, is_reply) = (&mut self.exchange.response, self.status == Some(200));
        let limit = if is_reply { ResponseReader::LIMIT } else { 1 << 16 };
        let added = &bytes[..bytes.len().min((limit + 1).saturating_sub(response.len()))];
        response.extend_from_slice(added);
        let relay = self.relay.as_mut().filter(|_| is_reply);
        (response.len() <= limit).then(|| relay.map(|relay| relay.advance(response, added.len())).unwrap_or_default())
    }

    /// Takes the end of the response, or why it did not come or broke off.
    pub fn end(&mut self, failure: Option<&str>) -> Action {
        self.exchange.received_at = crate::now();
        let broken = failure.map(brief).or_else(|| self.relay.as_ref()?.breakage());
        let ended = match (self.status, broken) {
            (None, cause) => {
                Ok(self.fail(502, Tally::Failed, format!("cannot reach the provider: {}", cause.unwrap_or_default())))
            }
            (Some(200), None) => self.check(),
            // What follows the receipt does not matter.
            (Some(200), Some(_)) if self.exchange.ticket().is_ok() => self.check(),
            (Some(200), Some(cause)) => {
                Ok(self.fail(502, Tally::Aborted, format!("the provider broke off its reply: {cause}")))
            }
            (Some(status @ 400..600), _) => {
                let report =
                    Report::new(&self.endpoint.base, Tally::Failed, format!("the provider answered HTTP {status}"));
                Ok(Delivery::new(status, false, std::mem::take(&mut self.exchange.response), report).into())
            }
            (Some(status), _) => Ok(self.fail(502, Tally::Failed, format!("the provider answered HTTP {status}"))),
        };
        self.or_failure(ended)
    }

    /// Takes the answer to an [`Action::Audit`] if its status is 200, or else why there is none.
    pub fn opening(&mut self, answer: Result<impl Read, String>) -> Action {
        let ended = (|| {
            let (audit, due) = self.audit.as_mut().ok_or_else(|| Error::Invalid("no audit is under way".into()))?;
            let Some(verdict) = audit.answer(&self.verifier, &self.exchange, answer, &|_, _| {})? else {
                due.store(0, Ordering::Relaxed);
                return Ok(Action::Audit(self.endpoint.audit_url(), audit.attempt().clone()));
            };
            self.conclude(verdict)
        })();
        self.or_failure(ended)
    }

    /// The client's own failure is not retried either, since it may have come between a cheat and its audit.
    fn or_failure(&self, action: Result<Action>) -> Action {
        action.unwrap_or_else(|error| {
            self.fail(UNPROCESSABLE, Tally::Failed, format!("the response was not checked: {error}"))
        })
    }

    fn fail(&self, status: u16, result: Tally, message: String) -> Action {
        Delivery::error(status, self.has_begun, Report::new(&self.endpoint.base, result, message), &Value::Null).into()
    }

    fn refused(&self) -> Result<Option<Action>> {
        let provider = &self.endpoint.base;
        Ok(self.client.ledger.refusal(provider)?.map(|refusal| {
            let cause = refusal["message"].as_str().unwrap_or("it was rejected");
            let message = format!("{provider} is refused until you clear it, because of an earlier response: {cause}");
            Delivery::error(UNPROCESSABLE, self.has_begun, Report::new(provider, Tally::Refused, message), &refusal)
                .into()
        }))
    }

    /// Checks the receipt, and only then decides on an audit.
    fn check(&mut self) -> Result<Action> {
        let (mut verdict, provider) = (self.verifier.check(&self.exchange)?, &self.endpoint.base);
        let is_late = verdict.code == Code::Clock && self.watch.was_held_up(self.began);
        if is_late {
            self.exchange.received_at = self.exchange.ticket()?.1.receipt.issued_at;
            verdict = self.verifier.check(&self.exchange)?;
        }
        let Some(signer) = verdict.signer.clone().filter(|_| verdict.verdict == Outcome::Unaudited) else {
            return self.conclude(verdict);
        };
        let pinned = self.client.ledger.pin(provider, &signer)?;
        if pinned != signer {
            return self
                .conclude(verdict.overrule(Code::Signer, format!("this provider has signed with {pinned} until now")));
        }
        if is_late {
            return self.conclude(Verdict { message: LATE.into(), ..verdict });
        }
        let (due, budget) = (self.client.draw_audit(provider)?, self.client.settings.byte_budget);
        // The budget holds for every response, or a provider could exceed it to escape the few audits unseen.
        if due.is_none() && budget == u64::MAX {
            return self.conclude(verdict);
        }
        match (self.largest_audit(), due) {
            (Ok(audit), Some(due)) => {
                let attempt = audit.attempt().clone();
                self.audit = Some((audit, due));
                Ok(Action::Audit(self.endpoint.audit_url(), attempt))
            }
            (Ok(_), None) => self.conclude(verdict),
            (Err(Error::NotFound(_)), _) if self.watch.was_held_up(self.began) => {
                self.conclude(Verdict { message: LATE.into(), ..verdict })
            }
            // A provider could otherwise escape its audit with a response that takes the rest of the window to check.
            (Err(error @ Error::NotFound(_)), _) => self.conclude(verdict.overrule(Code::Clock, error)),
            (Err(error), _) => self.conclude(verdict.overrule(Code::Feature, error)),
        }
    }

    fn largest_audit(&self) -> Result<Audit> {
        let (settings, folder) = (&self.client.settings, self.client.ledger.rejections());
        let within_budget = |level| {
            let audit = Audit::new(&self.verifier, &self.exchange, level, Some(&folder))?;
            let (size, budget) = (audit.attempt().size, settings.byte_budget);
            require!(size <= budget, "a routine audit of this response takes {size} bytes, and the budget is {budget}");
            Ok(audit)
        };
        let lesser = match settings.level {
            Level::Routine => &[][..],
            Level::Full => &[Level::Routine],
            Level::Deep { .. } => &[Level::Full, Level::Routine],
        };
        lesser.iter().fold(within_budget(settings.level), |audit, &level| audit.or_else(|_| within_budget(level)))
    }

    fn conclude(&mut self, mut verdict: Verdict) -> Result<Action> {
        let (response, word) = (&self.exchange.response, Tally::from(verdict.verdict).name());
        let (is_stream, mut body) = (self.relay.is_some(), None);
        if matches!(verdict.verdict, Outcome::Verified | Outcome::Unaudited) {
            body = self.relay.take().map_or_else(|| relay::whole(response, word), |relay| relay.rest(response, word));
            if body.is_none() {
                verdict =
                    verdict.overrule(Code::Response, "the response does not have the form that the request asks for");
            }
        }
        let (audit, result) = (self.audit.as_ref().map(|(audit, _)| &audit.challenge), Tally::from(verdict.verdict));
        let report = Report {
            coverage: audit.map(|challenge| self.verifier.coverage(&self.exchange, challenge)).transpose()?,
            verdict: Some(verdict.clone()),
            ..Report::new(&self.endpoint.base, result, format!("{}: {}", result.name(), verdict.message))
        };
        let Some(body) = body else { return Ok(self.withhold(report)) };
        // Another call may have caught the provider meanwhile.
        if let Some(refused) = self.refused()? {
            return Ok(refused);
        }
        let ticket = self.exchange.response()?.ticket.expect("its receipt holds");
        let mut delivery = Delivery::new(200, is_stream, body, report);
        delivery
            .headers
            .extend([(VERDICT, word.into()), ("x-receipt-id", ReceiptId::from_token(&ticket.token).to_string())]);
        delivery.release = Some((self.endpoint.release_url(), ticket.release_body()));
        Ok(delivery.into())
    }

    /// Ends a call whose response is rejected or unsupported.
    fn withhold(&mut self, mut report: Report) -> Action {
        if report.result == Tally::Rejected {
            let (ledger, audit) = (&self.client.ledger, self.audit.as_mut().map(|(audit, _)| audit));
            let saved =
                ledger.save_bundle(|file| BundleWriter::save(file, &self.verifier, &self.exchange, audit).map(drop));
            report.bundle = saved.as_ref().ok().map(|path| path.display().to_string());
            if let Err(error) = ledger.refuse(&self.endpoint.base, report.without_text()).and(saved) {
                report.message += &format!(" (this could not be saved: {error})");
            }
        }
        let evidence = report.without_text();
        Delivery::error(UNPROCESSABLE, self.has_begun, report, &evidence).into()
    }
}
