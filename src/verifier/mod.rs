//! The client's side: key, challenge, checks, verdict. Nothing here reads a file or the network.

mod audit;
mod key;
mod products;
mod receipt;
mod verdict;

pub use key::Key;
pub use verdict::{Chances, Check, CheckReport, Code, Outcome, Verdict};

use crate::error::{refuse, require};
use crate::model::{Description, Model};
use crate::replay::{Layout, Profile};
use crate::spec::{self, Language, Request, Route};
use crate::wire::{Challenge, Exchange, Level, MIN_WINDOW, Plan, SignedReceipt};
use crate::{Error, Progress, Result};
use products::Basis;
use std::io::Read;

/// What a client demands of a provider, beyond a right answer.
#[derive(Clone)]
pub struct Policy {
    /// The only signing key to accept.
    pub signer: Option<[u8; 32]>,
    /// The least time, in seconds, for which a receipt must stay open.
    pub min_window: u64,
    /// The smallest context that may end a reply early. By default only the model's own may.
    pub min_context: u32,
}

impl Default for Policy {
    fn default() -> Self {
        Self { signer: None, min_window: MIN_WINDOW, min_context: u32::MAX }
    }
}

/// Checks responses of one model. It can be shared between threads.
pub struct Verifier {
    /// What it demands.
    pub policy: Policy,
    language: Language,
    layout: Layout,
    basis: Basis,
}

/// The receipt of a response, and the token that opens it.
fn ticket_of(exchange: &Exchange) -> Result<(SignedReceipt, [u8; 32])> {
    let ticket = exchange.response()?.ticket.ok_or_else(|| Error::Invalid("the response has no receipt".into()))?;
    Ok((SignedReceipt::decode(&ticket.receipt)?, ticket.token))
}

impl Verifier {
    /// A verifier that checks products by Freivalds.
    pub fn from_key(key: Key) -> Result<Self> {
        let layout = Layout::new(key.description(), Profile::GgmlCpu);
        let (language, basis) = (Language::new(key.description().clone()), Basis::Key(key.into_secret(&layout)?));
        Ok(Self { policy: Policy::default(), language, layout, basis })
    }

    /// A verifier that computes products itself, and needs no secret.
    pub fn from_model(model: Model) -> Self {
        let (layout, language) =
            (Layout::new(model.description(), Profile::GgmlCpu), Language::new(model.description().clone()));
        Self { policy: Policy::default(), language, layout, basis: Basis::Weights(Box::new(model)) }
    }

    /// The model that it expects.
    pub fn description(&self) -> &Description {
        &self.language.description
    }

    /// Its tokenizer and template.
    pub fn language(&self) -> &Language {
        &self.language
    }

    /// Completes an OpenAI-style request body with a fresh nonce and every setting that it leaves open.
    pub fn prepare(&self, route: Route, body: &[u8]) -> Result<Vec<u8>> {
        Request::prepare(route, body, self.description(), crate::random()?, spec::date_of(crate::now()))
    }

    /// Draws a challenge for a response, and returns it with the body to send to `/v1/commitllm/open`. It refuses
    /// what the provider never promised, so that a missing opening is always the provider's fault.
    pub fn challenge(&self, exchange: &Exchange, level: Level) -> Result<(Challenge, Vec<u8>)> {
        let (signed, token) = ticket_of(exchange)?;
        let receipt = &signed.receipt;
        if crate::now() + MIN_WINDOW / 3 > receipt.open_until {
            return Err(Error::NotFound("the receipt's audit window has passed, or is about to".into()));
        }
        let (seed, dice) = (crate::random()?, u32::from_le_bytes(crate::random()?.as_chunks().0[0]));
        let choice = dice % receipt.choices.len() as u32;
        let challenge =
            Challenge { receipt: signed.id, choice, level, seed, products: matches!(self.basis, Basis::Key(_)) };
        self.plan(&signed, &challenge)?;
        let body = challenge.to_body(token);
        Ok((challenge, body))
    }

    fn plan(&self, signed: &SignedReceipt, challenge: &Challenge) -> Result<Plan> {
        let receipt = &signed.receipt;
        let choice = receipt.choices.get(challenge.choice as usize).filter(|_| challenge.receipt == signed.id);
        let extent =
            receipt.extent(choice.ok_or_else(|| Error::Invalid("the challenge is for another receipt".into()))?);
        require!(
            extent.positions() < self.layout.shape.context,
            "the receipt has more tokens than the model's context"
        );
        require!(
            challenge.products || matches!(self.basis, Basis::Weights(_)),
            "this audit holds no products, so only a verifier with the model's weights can check it"
        );
        let plan = Plan::new(challenge, &self.layout, extent)?;
        if plan.cells() > receipt.budget {
            let (asked, allowed) =
                [plan.cells(), receipt.budget].map(|cells| cells / self.layout.segments() as u64).into();
            refuse!("a deep audit of {asked} positions: this provider opens at most {allowed}, so name a range");
        }
        Ok(plan)
    }

    /// The most bytes that the opening for a challenge can have. It lies within a few percent of the true size.
    pub fn opening_limit(&self, exchange: &Exchange, challenge: &Challenge) -> Result<u64> {
        let (signed, _) = ticket_of(exchange)?;
        Ok(self.plan(&signed, challenge)?.size_limit(&self.layout, &signed.receipt.choices[challenge.choice as usize]))
    }

    /// Checks a response against its receipt alone. At best that gives [`Outcome::Unaudited`].
    pub fn check(&self, exchange: &Exchange) -> Result<Verdict> {
        let mut verdict = Verdict::new(self.description());
        let checked = self.check_receipt(exchange, &mut verdict)?;
        Ok(verdict.conclude(checked.map(|_| None)))
    }

    /// Checks a response and the opening that `challenge` asked for. Progress is in cells. Errors are local: whatever
    /// the provider did wrong, an opening that fails to be read included, is in the verdict.
    pub fn verify(
        &self,
        exchange: &Exchange,
        challenge: &Challenge,
        opening: impl Read,
        progress: Progress,
    ) -> Result<Verdict> {
        let mut verdict = Verdict::new(self.description());
        let audited = match self.check_receipt(exchange, &mut verdict)? {
            Ok(claim) => {
                let plan = self.plan(&claim.signed, challenge)?;
                self.audit(&claim, challenge, &plan, opening, &mut verdict, progress).map(Some)
            }
            Err(fault) => Err(fault),
        };
        Ok(verdict.conclude(audited))
    }
}
