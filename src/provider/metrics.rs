//! Counts, and their text for Prometheus. They are too few to link a client crate into every engine.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// In seconds.
const BOUNDS: [f64; 10] = [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];

#[derive(Default)]
pub struct Histogram {
    buckets: [Counter; BOUNDS.len() + 1],
    microseconds: Counter,
}

impl Histogram {
    pub fn observe(&self, time: Duration) {
        self.buckets[BOUNDS.partition_point(|&bound| bound < time.as_secs_f64())].add(1);
        self.microseconds.add(time.as_micros() as u64);
    }
}

#[derive(Default)]
pub struct Report(pub String);

impl Report {
    fn family(&mut self, name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = String>) {
        let _ = write!(self.0, "# HELP commitllm_{name} {help}\n# TYPE commitllm_{name} {kind}\n");
        samples.into_iter().for_each(|sample| _ = writeln!(self.0, "commitllm_{name}{sample}"));
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: usize) {
        self.family(name, "gauge", help, [format!(" {value}")]);
    }

    pub fn counter(&mut self, name: &str, help: &str, counter: &Counter) {
        self.family(&format!("{name}_total"), "counter", help, [format!(" {}", counter.get())]);
    }

    pub fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        let (mut count, mut samples) = (0, Vec::new());
        for (bound, bucket) in BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]).zip(&histogram.buckets) {
            count += bucket.get();
            samples.push(format!("_bucket{{le=\"{bound}\"}} {count}"));
        }
        samples.extend([format!("_sum {}", histogram.microseconds.get() as f64 / 1e6), format!("_count {count}")]);
        self.family(&format!("{name}_seconds"), "histogram", help, samples);
    }
}
