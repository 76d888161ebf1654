//! What the proxy has seen since it started: for Prometheus, the status page and the log.

use crate::report::log;
use commitllm::client::{Report, Tally};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The page shows this many minutes, audits, and bytes of a reply.
const MINUTES: u64 = 60;
const AUDITS: usize = 20;
const TEXT: usize = 4096;

#[derive(Default)]
struct Recent {
    /// For each minute, a count for each [`Tally`].
    minutes: BTreeMap<u64, [u64; Tally::ALL.len()]>,
    /// Audits and rejections with their numbers, the latest first.
    audits: VecDeque<(u64, Report)>,
}

pub struct History {
    registry: Registry,
    responses: Family<[(&'static str, &'static str); 1], Counter>,
    cancelled: Counter,
    audit_time: Histogram,
    refused: Gauge,
    recent: Mutex<Recent>,
}

impl History {
    pub fn new() -> Self {
        let (responses, cancelled, refused): (Family<_, _>, Counter, Gauge) = Default::default();
        let (audit_time, mut registry) =
            (Histogram::new(exponential_buckets(0.01, 3.0, 10)), Registry::with_prefix("commitllm_proxy"));
        registry.register("responses", "Calls, by what came of them", responses.clone());
        registry.register(
            "cancelled",
            "The unaudited ones that the application left before their receipt came",
            cancelled.clone(),
        );
        registry.register("audit_seconds", "From a response to the verdict of its audit", audit_time.clone());
        registry.register("refused", "Whether the provider is refused", refused.clone());
        let history = Self { registry, responses, cancelled, audit_time, refused, recent: Mutex::default() };
        Tally::ALL.into_iter().for_each(|result| drop(history.counter(result)));
        history
    }

    fn counter(&self, result: Tally) -> Counter {
        self.responses.get_or_create_owned(&[("result", result.name())])
    }

    fn recent(&self) -> MutexGuard<'_, Recent> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn count(&self, result: Tally) {
        let (minutes, now) = (&mut self.recent().minutes, commitllm::now() / 60);
        self.counter(result).inc();
        minutes.entry(now).or_default()[result as usize] += 1;
        minutes.retain(|&minute, _| minute + MINUTES > now);
    }

    pub fn add_cancelled(&self) {
        self.cancelled.inc();
        self.count(Tally::Unaudited);
    }

    pub fn add(&self, mut report: Report, took: Duration) {
        self.count(report.result);
        if matches!(report.result, Tally::Rejected | Tally::Unsupported | Tally::Aborted) {
            log(format_args!(
                "{}{}",
                report.message,
                report.bundle.as_ref().map_or(String::new(), |path| format!("; saved {path}"))
            ));
        }
        if report.coverage.is_some() {
            self.audit_time.observe(took.as_secs_f64());
        }
        if let (Some(verdict), true) =
            (&mut report.verdict, report.coverage.is_some() || report.result == Tally::Rejected)
        {
            (verdict.text, verdict.response) = (verdict.text[..verdict.text.floor_char_boundary(TEXT)].into(), None);
            let audits = &mut self.recent().audits;
            audits.push_front((audits.front().map_or(1, |(number, _)| number + 1), report));
            audits.truncate(AUDITS);
        }
    }

    pub fn metrics(&self, is_refused: bool) -> String {
        let mut text = String::new();
        self.refused.set(is_refused.into());
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }

    /// What the page shows, with the audit of some number or else the latest.
    pub fn view(&self, number: Option<u64>) -> Value {
        let (recent, now) = (self.recent(), commitllm::now() / 60);
        let minutes = (now + 1 - MINUTES..=now).map(|minute| {
            let counts = recent.minutes.get(&minute).copied().unwrap_or_default();
            json!({"time": 60 * minute, "counts": counts, "total": counts.iter().sum::<u64>()})
        });
        let shown = recent.audits.iter().find(|(own, _)| number.is_none_or(|number| number == *own));
        json!({
            "totals": Tally::ALL.map(|result| json!({"name": result.name(), "count": self.counter(result).get()})),
            "minutes": Value::from_iter(minutes),
            "audits": recent.audits,
            "shown": shown.map(|(number, report)| json!({"number": number, "verdict": report.verdict, "coverage": report.coverage, "bundle": report.bundle})),
        })
    }
}
