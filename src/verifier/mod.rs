//! The client's side: key, challenge, checks, verdict. Nothing here reads a file or the network.

mod audit;
mod chances;
mod coverage;
mod freivalds;
mod key;
mod keyfile;
mod layouts;
mod products;
mod receipt;
mod verdict;

pub use chances::Chances;
pub use coverage::{Area, ChoiceCoverage, Coverage};
pub use freivalds::freivalds;
pub use key::Key;
pub use verdict::{Check, CheckReport, Code, Outcome, Verdict};

use crate::error::{refuse, require};
use crate::model::{Description, Model};
use crate::replay::{CacheType, Layout, Profile};
use crate::spec::{self, Language, Request, Route};
use crate::wire::{Challenge, Exchange, Level, MIN_WINDOW, Plan, Receipt, SignedReceipt};
use crate::{Error, Progress, Result};
use layouts::Layouts;
use products::Basis;
use std::io::Read;
use std::sync::Arc;

/// What a client demands of a provider, beyond a right answer.
#[derive(Clone)]
pub struct Policy {
    /// The only signing key to accept.
    pub signer: Option<[u8; 32]>,
    /// The least time, in seconds, for which a receipt must stay open.
    pub min_window: u64,
    /// The smallest context that may end a reply early. By default only the model's own may.
    pub min_context: u32,
    /// A numerics profile to accept beside the strictest. A cheat would declare the loosest that passes.
    pub allowed_profile: Profile,
    /// The coarsest type of KV cache to accept. F16 and F32 always are.
    pub allowed_kv_type: CacheType,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            signer: None,
            min_window: MIN_WINDOW,
            min_context: u32::MAX,
            allowed_profile: Profile::GgmlCpu,
            allowed_kv_type: CacheType::F16,
        }
    }
}

/// Checks responses of one model. It can be shared between threads.
pub struct Verifier {
    /// What it demands.
    pub policy: Policy,
    language: Language,
    layouts: Layouts,
    basis: Basis,
}

impl Verifier {
    /// A verifier that checks products by Freivalds.
    pub fn from_key(key: Key) -> Result<Self> {
        Ok(Self::new(key.description().clone(), Basis::Key(key.into_secret())))
    }

    /// A verifier that computes products itself, and needs no secret.
    pub fn from_model(model: Model) -> Self {
        Self::new(model.description().clone(), Basis::Weights(Box::new(model)))
    }

    fn new(description: Arc<Description>, basis: Basis) -> Self {
        // glibc keeps twice as much free memory as the largest block that it has seen freed. With less than a routine
        // audit needs, each one would spend a seventh of its time on page faults.
        std::hint::black_box(&mut Vec::<u8>::new()).try_reserve(4 << 20).ok();
        Self { policy: Policy::default(), language: Language::new(description), layouts: Layouts::default(), basis }
    }

    /// The layout under the profile that a receipt names, or under the strictest if it names none that is known.
    pub fn layout_of(&self, receipt: &Receipt) -> &Layout {
        self.layouts.of(self.description(), receipt)
    }

    /// The model that it expects.
    pub fn description(&self) -> &Description {
        &self.language.description
    }

    /// Its tokenizer and template.
    pub fn language(&self) -> &Language {
        &self.language
    }

    /// Expects a provider's own chat template in place of the model's. Read it first: a template can add anything to
    /// a prompt.
    pub fn pin_template(&mut self, source: &str) -> Result<()> {
        self.language.pin_template(source)
    }

    /// Completes an OpenAI-style request body with a fresh nonce and every setting that it leaves open.
    pub fn prepare(&self, route: Route, body: &[u8]) -> Result<Vec<u8>> {
        Request::prepare(route, body, self.description(), crate::random()?, spec::date_of(crate::now()))
    }

    /// Draws a challenge for a response, and returns it with the body to send to `/v1/commitllm/open`. It refuses
    /// what the provider never promised, so that a missing opening is always the provider's fault.
    pub fn challenge(&self, exchange: &Exchange, level: Level) -> Result<(Challenge, Vec<u8>)> {
        let (token, signed) = exchange.ticket()?;
        let receipt = &signed.receipt;
        if crate::now() + MIN_WINDOW / 3 > receipt.open_until {
            return Err(Error::NotFound("the receipt's audit window has passed, or is about to".into()));
        }
        let products = matches!(self.basis, Basis::Key(_));
        let challenge = Challenge { receipt: signed.id, level, seed: crate::random()?, products };
        self.plan(&signed, &challenge)?;
        let body = challenge.to_body(token);
        Ok((challenge, body))
    }

    fn plan(&self, signed: &SignedReceipt, challenge: &Challenge) -> Result<Vec<Plan>> {
        let (receipt, layout) = (&signed.receipt, self.layout_of(&signed.receipt));
        let extents = receipt.choices.iter().map(|choice| receipt.extent(choice));
        require!(challenge.receipt == signed.id, "the challenge is for another receipt");
        let fits = extents.clone().all(|extent| extent.positions() < layout.shape.context);
        require!(
            fits && extents.len() <= spec::OutputSpec::MAX_CHOICES,
            "the receipt has more tokens or choices than any response"
        );
        require!(
            challenge.products || matches!(self.basis, Basis::Weights(_)),
            "this audit holds no products, so only a verifier with the model's weights can check it"
        );
        let plans = Plan::for_choices(challenge, layout, extents)?;
        let cells = plans.iter().map(Plan::cells).sum();
        if cells > receipt.budget {
            let [asked, allowed] =
                [cells, receipt.budget].map(|cells| cells / (layout.segments() * plans.len()) as u64);
            refuse!("a deep audit of {asked} positions: this provider opens at most {allowed}, so name a range");
        }
        Ok(plans)
    }

    fn size_limit(&self, signed: &SignedReceipt, plans: &[Plan]) -> u64 {
        let layout = self.layout_of(&signed.receipt);
        plans.iter().zip(&signed.receipt.choices).map(|(plan, choice)| plan.size_limit(layout, choice)).sum()
    }

    /// The most bytes that the opening for a challenge can have. It lies within a few percent of the true size.
    pub fn opening_limit(&self, exchange: &Exchange, challenge: &Challenge) -> Result<u64> {
        let (_, signed) = exchange.ticket()?;
        Ok(self.size_limit(&signed, &self.plan(&signed, challenge)?))
    }

    /// What a challenge opens.
    pub fn coverage(&self, exchange: &Exchange, challenge: &Challenge) -> Result<Coverage> {
        let (_, signed) = exchange.ticket()?;
        Ok(Coverage::new(self.layout_of(&signed.receipt), &self.plan(&signed, challenge)?))
    }

    /// The verdict on a request that was never sent.
    pub(crate) fn refusal(&self, code: Code, message: impl ToString) -> Verdict {
        Verdict::new(self.description()).overrule(code, message)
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
                let plans = self.plan(&claim.signed, challenge)?;
                self.audit(&claim, challenge, &plans, opening, &mut verdict, progress).map(Some)
            }
            Err(fault) => Err(fault),
        };
        Ok(verdict.conclude(audited))
    }
}
