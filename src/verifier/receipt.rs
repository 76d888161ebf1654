//! The checks that need no opening: is this receipt about this request and this reply?

use super::Verifier;
use super::verdict::{Check, Code, Fault, Verdict};
use crate::spec::{self, Finish, Reply, Request};
use crate::wire::{Choice, Exchange, Output, Plan, Receipt, Response, SignedReceipt, Specs, Usage};
use crate::{Error, Result};

/// A receipt that has passed, with what the client derived from its own request.
pub struct Claim {
    pub signed: SignedReceipt,
    pub request: Request,
    pub prompt: Vec<u32>,
}

/// Reads the response, its receipt and its specs.
fn read(exchange: &Exchange, verdict: &mut Verdict) -> Result<(Response, SignedReceipt, Specs), Fault> {
    let response = exchange.response().map_err(|error| Fault::new(Code::Response, error))?;
    verdict.text = response.outputs.first().map(|output| output.content.clone()).unwrap_or_default();
    let ticket = match (&response.error, &response.ticket) {
        (None, Some(ticket)) => ticket,
        (Some(error), _) => {
            return Err(Fault::new(Code::NoReceipt, format!("the provider reported an error: {error}")));
        }
        (None, None) => {
            return Err(Fault::new(
                Code::NoReceipt,
                "the response has no receipt; does the server run with --commitllm?",
            ));
        }
    };
    let signed = SignedReceipt::decode(&ticket.receipt).map_err(|error| match error {
        Error::Unsupported(_) => Fault::new(Code::Feature, error),
        _ => Fault::new(Code::Receipt, error),
    })?;
    verdict.signer = Some(hex::encode(signed.receipt.signer));
    let specs = serde_json::from_str(&signed.receipt.specs).map_err(|error| {
        Fault::new(Code::Feature, format!("this verifier cannot read the receipt's specs: {error}"))
    })?;
    Ok((response, signed, specs))
}

impl Verifier {
    /// The outer error is the client's own: its request is not one that could have been verified.
    pub(super) fn check_receipt(&self, exchange: &Exchange, verdict: &mut Verdict) -> Result<Result<Claim, Fault>> {
        let request = match Request::parse(exchange.route, &exchange.request, self.description()) {
            Err(error @ Error::Unsupported(_)) => return Ok(Err(Fault::new(Code::Feature, error))),
            other => other?,
        };
        let (response, signed, specs) = match read(exchange, verdict) {
            Ok(parts) => parts,
            Err(fault) => return Ok(Err(fault)),
        };
        // A client that named no date accepts the provider's, if that is today somewhere.
        let nearby = [0, 86_400, 2 * 86_400]
            .map(|offset| spec::date_of(exchange.received_at.saturating_add(offset).saturating_sub(86_400)));
        let date =
            request.date.unwrap_or(if nearby.contains(&specs.input.date) { specs.input.date } else { nearby[1] });
        let (prompt, input) = self.language.prompt(&request, date)?;

        let claim = Claim { signed, request, prompt };
        let checked = self
            .check_specs(&claim, &specs, &input, verdict)
            .and_then(|()| self.check_outputs(&claim, &response, verdict))
            .and_then(|()| self.check_promise(&claim.signed.receipt, exchange.received_at));
        Ok(checked.map(|()| {
            verdict.passed(Check::Receipt, 1);
            claim
        }))
    }

    fn check_specs(
        &self,
        claim: &Claim,
        specs: &Specs,
        input: &spec::InputSpec,
        verdict: &mut Verdict,
    ) -> Result<(), Fault> {
        let (receipt, request) = (&claim.signed.receipt, &claim.request);
        let is_pinned_signer = self.policy.signer.is_none_or(|signer| signer == receipt.signer);
        Fault::unless(
            is_pinned_signer,
            Code::Signer,
            "the receipt is signed by another key than the one that is pinned",
        )?;
        Fault::unless(
            receipt.nonce == request.nonce,
            Code::Nonce,
            "the receipt answers another request: its nonce differs",
        )?;

        let identity = hex::encode(specs.model.identity);
        let message =
            format_args!("the provider claims the model {identity}, and the verifier is for {}", verdict.model);
        Fault::unless(specs.model.identity == self.description().identity, Code::Model, message)?;
        let profile = self.layout.profile.name();
        let message = format_args!(
            "the provider's numerics profile is {:?}, and only {profile:?} is accepted",
            specs.model.profile
        );
        Fault::unless(specs.model.profile == profile, Code::Profile, message)?;
        verdict.profile = Some(profile);

        let is_own_prompt = receipt.prompt_tokens as usize == claim.prompt.len()
            && receipt.prompt == Receipt::prompt_digest(&claim.prompt);
        let message = format_args!(
            "the provider's prompt ({} tokens) is not the request's ({})",
            receipt.prompt_tokens,
            claim.prompt.len()
        );
        Fault::unless(is_own_prompt, Code::Prompt, message)?;
        verdict.passed(Check::Prompt, claim.prompt.len());

        Fault::unless(
            specs.input == *input,
            Code::InputSpec,
            "the receipt names other messages, another template or another date",
        )?;
        Fault::unless(
            specs.decode == request.decode,
            Code::DecodeSpec,
            "the provider sampled with other settings than the request's",
        )?;
        Fault::unless(
            specs.output == request.output,
            Code::OutputSpec,
            "the provider used other limits or stop strings than the request's",
        )
    }

    /// What a choice's tokens must have been sent as.
    fn replay_output(&self, claim: &Claim, choice: &Choice) -> Result<Output, Fault> {
        let shape = &self.layout.shape;
        let context = shape.context.min(claim.signed.receipt.context as usize);
        let mut reply = Reply::new(&claim.request.output, context.saturating_sub(claim.prompt.len()));
        for &token in &choice.tokens {
            Fault::unless(reply.finish().is_none(), Code::Output, "the receipt has tokens after the reply's end")?;
            Fault::unless(
                (token as usize) < shape.tokens,
                Code::Output,
                "the receipt has a token that the model lacks",
            )?;
            reply.push(token, &self.language);
        }
        let finish =
            reply.finish().ok_or_else(|| Fault::new(Code::Output, "the reply stops before anything ended it"))?;
        Fault::unless(
            finish != Finish::Context || context >= shape.context.min(self.policy.min_context as usize),
            Code::Context,
            format_args!(
                "the provider ended the reply at its own context of {context} tokens; set `max_tokens` to at most {}, or \
                 accept that context with --min-context",
                choice.tokens.len()
            ),
        )?;
        Ok(Output { content: reply.text().into(), finish_reason: Some(finish.reason().into()) })
    }

    fn check_outputs(&self, claim: &Claim, response: &Response, verdict: &mut Verdict) -> Result<(), Fault> {
        let choices = &claim.signed.receipt.choices;
        Fault::unless(
            choices.len() == 1 && response.outputs.len() == 1,
            Code::Output,
            "the number of choices is not the request's",
        )?;
        for (choice, received) in choices.iter().zip(&response.outputs) {
            let output = self.replay_output(claim, choice)?;
            Fault::unless(
                output == *received && output.digest() == choice.output,
                Code::Output,
                "the reply is not what its tokens spell",
            )?;
        }

        let usage = Usage::new(claim.prompt.len(), choices.iter().map(|choice| choice.tokens.len()).sum());
        let message = format_args!(
            "the usage is not {} prompt and {} completion tokens",
            usage.prompt_tokens, usage.completion_tokens
        );
        Fault::unless(
            !response.usages.is_empty() && response.usages.iter().all(|stated| *stated == usage),
            Code::Usage,
            message,
        )?;
        verdict.passed(Check::Output, usage.completion_tokens);
        verdict.usage = Some(usage);
        Ok(())
    }

    /// Whether the provider promises to open enough, for long enough.
    fn check_promise(&self, receipt: &Receipt, received_at: u64) -> Result<(), Fault> {
        let (window, least) = (receipt.open_until.saturating_sub(receipt.issued_at), self.policy.min_window);
        Fault::unless(
            window >= least,
            Code::Window,
            format_args!("the receipt stays open for {window} s, and {least} s are required"),
        )?;
        Fault::unless(
            receipt.budget >= Plan::full_cells(&self.layout),
            Code::Budget,
            "the receipt does not allow a full audit",
        )?;
        // Half of the least window is left for the response's way here and for clocks that differ.
        let left = i128::from(receipt.open_until) - i128::from(received_at);
        let message = format_args!(
            "by this machine's clock the receipt came with {left} s of its window left; is a clock wrong?"
        );
        Fault::unless(left >= (least / 2).into(), Code::Clock, message)
    }
}
