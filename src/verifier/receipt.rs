//! The checks that need no opening: is this receipt about this request and this reply?

use super::Verifier;
use super::verdict::{Check, Code, Fault, Verdict};
use crate::error::brief;
use crate::replay::{CacheType, Profile};
use crate::spec::{self, Finish, Job, Output, Reply, Request};
use crate::wire::{self, Exchange, ModelSpec, Plan, Receipt, Response, SignedReceipt, Specs, Usage};
use crate::{Error, Result};

/// A receipt that has passed, with what the client derived from its own request.
pub struct Claim {
    pub signed: SignedReceipt,
    pub job: Job,
    /// The choices as they were received.
    pub outputs: Vec<Output>,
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
        Fault::new(Code::Feature, format!("this verifier cannot read the receipt's specs: {}", brief(error)))
    })?;
    Ok((response, signed, specs))
}

/// Whether the provider worked from what the client derives from its own request.
fn check_job(Claim { signed, job, .. }: &Claim, specs: &Specs, verdict: &mut Verdict) -> Result<(), Fault> {
    let (claimed, own) = (signed.receipt.prompt_tokens as usize, job.prompt.len());
    let is_own_prompt = claimed == own && signed.receipt.prompt == Receipt::prompt_digest(&job.prompt);
    Fault::unless(
        is_own_prompt,
        Code::Prompt,
        format_args!("the provider's prompt ({claimed} tokens) is not the request's ({own})"),
    )?;
    verdict.passed(Check::Prompt, own);

    Fault::unless(
        specs.decode == job.decode,
        Code::DecodeSpec,
        "the provider sampled with other settings, or another grammar, than the request's",
    )?;
    Fault::unless(
        specs.output == job.output,
        Code::OutputSpec,
        "the provider used other limits, stop strings or reply settings than the request's",
    )?;
    Fault::unless(
        specs.input == job.input,
        Code::InputSpec,
        "the receipt names another request, date or tokenising policy",
    )
}

impl Verifier {
    /// The outer error is the client's own: its request is not one that could have been verified.
    pub(super) fn check_receipt(&self, exchange: &Exchange, verdict: &mut Verdict) -> Result<Result<Claim, Fault>> {
        match self.try_receipt(exchange, verdict) {
            Err(error @ Error::Unsupported(_)) => Ok(Err(Fault::new(Code::Feature, error))),
            other => other,
        }
    }

    fn try_receipt(&self, exchange: &Exchange, verdict: &mut Verdict) -> Result<Result<Claim, Fault>> {
        let request = Request::parse(exchange.route, &exchange.request, self.description())?;
        let read = read(exchange, verdict).and_then(|(response, signed, specs)| {
            self.check_setting(&request, &signed.receipt, &specs, verdict).map(|()| (response, signed, specs))
        });
        let (response, signed, specs) = match read {
            Ok(parts) => parts,
            Err(fault) => return Ok(Err(fault)),
        };
        // A client that named no date accepts the provider's, if that is today somewhere.
        let nearby = [0, 86_400, 2 * 86_400]
            .map(|offset| spec::date_of(exchange.received_at.saturating_add(offset).saturating_sub(86_400)));
        let date =
            request.date.unwrap_or(if nearby.contains(&specs.input.date) { specs.input.date } else { nearby[1] });

        let claim = Claim { signed, job: self.language.resolve(&request, date)?, outputs: response.outputs };
        let checked = check_job(&claim, &specs, verdict)
            .and_then(|()| self.check_outputs(&claim, &response.usages, verdict))
            .and_then(|()| self.check_promise(&claim.signed.receipt, exchange.received_at));
        Ok(checked.map(|()| {
            verdict.passed(Check::Receipt, 1);
            verdict.response = verdict.usage.map(|usage| wire::checked_fields(exchange.route, &claim.outputs, usage));
            claim
        }))
    }

    /// Who answered what, with which model and template.
    fn check_setting(
        &self,
        request: &Request,
        receipt: &Receipt,
        specs: &Specs,
        verdict: &mut Verdict,
    ) -> Result<(), Fault> {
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
        let (claimed, layout) = (&specs.model, self.layout_of(receipt));
        let (expected, profile, cache) =
            (ModelSpec::new(self.description(), layout), layout.profile, layout.setup.cache);
        Fault::unless(
            claimed.profile == expected.profile && claimed.kv_type == expected.kv_type,
            Code::Profile,
            format_args!(
                "this verifier does not know the numerics profile {:?} with a KV cache in {:?}",
                brief(&claimed.profile),
                brief(&claimed.kv_type)
            ),
        )?;
        Fault::unless(
            profile == Profile::GgmlCpu || profile == self.policy.allowed_profile,
            Code::Profile,
            format_args!(
                "the provider's numerics profile has wider bounds than the CPU's; accept it with --allow-profile {}",
                profile.name()
            ),
        )?;
        Fault::unless(
            cache.coarsest() <= self.policy.allowed_kv_type.max(CacheType::F16),
            Code::Profile,
            format_args!(
                "the provider's KV cache is coarser than F16, which changes its answers; accept it with --allow-kv-type {}",
                cache.coarsest().name()
            ),
        )?;
        profile.admit(self.description(), cache).map_err(|error| Fault::new(Code::Profile, error))?;
        Fault::unless(
            self.basis.serves(profile),
            Code::Profile,
            "this key was made with --cpu-only; make one without it to audit a provider on a GPU",
        )?;
        Fault::unless(
            *claimed == expected,
            Code::Model,
            "the provider claims an adapter, or other constants than the model's",
        )?;
        (verdict.profile, verdict.kv_type) = (Some(profile.name()), Some(expected.kv_type));

        Fault::unless(
            specs.input.template == self.language.template_digest(request),
            Code::Template,
            "the provider uses another chat template than expected; get it, read it, and pin it with --chat-template",
        )
    }

    /// Checks that a choice was sent as its tokens spell it.
    fn check_output(&self, claim: &Claim, index: usize) -> Result<(), Fault> {
        let (choice, received, shape) =
            (&claim.signed.receipt.choices[index], &claim.outputs[index], &self.description().shape);
        let context = shape.context.min(claim.signed.receipt.context as usize);
        let mut reply = Reply::new(&claim.job, index as u32, context);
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

        // The numbers are the provider's, bound by the digest here and held to the replay in each opened tail.
        let logprobs_fit = claim.job.output.logprobs.map_or(received.logprobs.is_empty(), |count| {
            let mut entries = received.logprobs.iter().zip(&choice.tokens);
            received.logprobs.len() == choice.tokens.len()
                && entries.all(|(entry, &token)| entry.is_well_formed(token, count as usize, &self.language.tokenizer))
        });
        Fault::unless(logprobs_fit, Code::Output, "the log probabilities are not those of the reply's tokens")?;
        let output = Output { logprobs: received.logprobs.clone(), ..reply.take() };
        Fault::unless(output == *received, Code::Output, "the reply is not what its tokens spell")?;
        Fault::unless(
            output.digest() == choice.output,
            Code::Output,
            "the reply is not the one that the provider signed",
        )?;
        Fault::unless(
            finish != Finish::Context || context >= shape.context.min(self.policy.min_context as usize),
            Code::Context,
            format_args!(
                "the provider ended the reply at its own context of {context} tokens; set `max_tokens` to at most {}, or \
                 accept that context with --min-context",
                choice.tokens.len()
            ),
        )
    }

    fn check_outputs(&self, claim: &Claim, usages: &[Usage], verdict: &mut Verdict) -> Result<(), Fault> {
        let (choices, count) = (&claim.signed.receipt.choices, claim.job.output.choices as usize);
        Fault::unless(
            choices.len() == count && claim.outputs.len() == count,
            Code::Output,
            "the number of choices is not the request's",
        )?;
        (0..count)
            .try_for_each(|index| self.check_output(claim, index).inspect_err(|_| verdict.choice = Some(index)))?;

        let usage = Usage::new(claim.job.prompt.len(), choices.iter().map(|choice| choice.tokens.len()).sum());
        let message = format_args!(
            "the usage is not {} prompt and {} completion tokens",
            usage.prompt_tokens, usage.completion_tokens
        );
        Fault::unless(!usages.is_empty() && usages.iter().all(|stated| *stated == usage), Code::Usage, message)?;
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
            receipt.budget >= Plan::full_cells(self.layout_of(receipt)) * receipt.choices.len() as u64,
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
