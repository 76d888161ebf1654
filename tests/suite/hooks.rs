//! The hooks' own contract. The values that they get here mean nothing.

use crate::support::*;
use commitllm::provider::{Batch, Config, Prefix, Provider, Row, Session};
use commitllm::replay::Profile;
use commitllm::spec::Route;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only counts, and leaves the work to the system.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const ROWS: [Row; 3] = [
    Row { sequence: 3, position: 0, token: 7 },
    Row { sequence: 9, position: 5, token: 0 },
    Row { sequence: 3, position: 1, token: 8 },
];

fn started(provider: &Arc<Provider>) -> Session {
    let body = format!(r#"{{"prompt": [7, 8], "max_tokens": 1, "commitllm": {{"nonce": "{}"}}}}"#, "00".repeat(32));
    let mut session = provider.accept(Route::Completion, body.as_bytes()).unwrap().unwrap();
    assert_eq!(session.start(3, Prefix::default()).unwrap(), 0);
    session
}

/// Calls every hook but number `skipped`. Returns how many hooks there are, and how often they allocated.
fn call_hooks(provider: &Provider, batch: &Batch, rows: &[Row], skipped: Option<usize>) -> (usize, usize) {
    let (layout, shape) = (provider.layout(), provider.layout().shape);
    let (bytes, floats, halves) =
        (vec![0; 1 << 20], vec![0.0; rows.len() * shape.width], vec![0; rows.len() * shape.kv_heads * shape.head_size]);
    let (before, mut count) = (ALLOCATIONS.get(), 0);
    let mut call = |hook: &dyn Fn() -> Result<(), &'static str>| {
        if skipped != Some(count) {
            hook().unwrap();
        }
        count += 1;
    };
    for stack in &layout.stacks {
        call(&|| batch.matmul(stack.matrices[0], rows, &bytes[..rows.len() * stack.format.engine_bytes()]));
    }
    for layer in 0..shape.layers {
        call(&|| batch.attention(layer, rows, &halves, &halves));
        if layout.checkpoint_before(layer + 1).is_some() {
            call(&|| batch.residual(layer + 1, rows, &floats));
        }
    }
    (count, ALLOCATIONS.get() - before)
}

#[test]
fn hooks_do_not_allocate_and_a_trace_with_any_gap_yields_no_token() {
    let folder = scratch();
    let provider =
        Provider::new(Config { ring_bytes: 64 << 20, ..Config::new(synthetic("mixed"), folder.path().into()) })
            .unwrap();
    let logits = vec![0.0; provider.layout().shape.tokens];
    let pass = |rows: &[Row], computed: bool, hooks: &mut dyn FnMut(&Batch)| {
        let mut session = started(&provider);
        let batch = provider.begin_batch(rows).unwrap();
        hooks(&batch);
        batch.end(computed);
        session.sample(&logits).map(|step| step.done).map_err(|error| error.to_string())
    };

    let mut counted = (0, 0);
    assert_eq!(pass(&ROWS, true, &mut |batch| counted = call_hooks(&provider, batch, &ROWS, None)), Ok(true));
    assert_eq!(counted.1, 0);
    assert!(provider.begin_batch(&ROWS).is_none(), "a sequence is traced only while its request lives");

    for skipped in 0..counted.0 {
        let error = pass(&ROWS, true, &mut |batch| _ = call_hooks(&provider, batch, &ROWS, Some(skipped))).unwrap_err();
        assert!(error.contains("no receipt can be given"), "{error}");
    }
    let fails = |rows: &[Row], computed, cause: &str, extra: &dyn Fn(&Batch)| {
        let hooks = &mut |batch: &Batch| {
            call_hooks(&provider, batch, rows, None);
            extra(batch);
        };
        let error = pass(rows, computed, hooks).unwrap_err();
        assert!(error.contains(cause), "{error}");
    };
    fails(&ROWS, false, "failed in a batch", &|_| {});
    fails(&ROWS[2..], true, "position 1 where 0 was next", &|_| {});
    fails(&[Row { token: 1, ..ROWS[0] }], true, "another token", &|_| {});
    fails(&ROWS, true, "the same row twice", &|batch| assert!(batch.residual(4, &ROWS[..1], &[0.0; 768]).is_err()));
    fails(&ROWS, true, "wrong size", &|batch| assert!(batch.attention(0, &ROWS, &[0], &[0]).is_err()));
}

#[test]
fn batches_may_end_after_their_token_is_drawn_but_in_order_and_before_the_commitment() {
    let folder = scratch();
    let defaults = Config::new(synthetic("mixed-quantised"), folder.path().into());
    let provider = Provider::new(Config { ring_bytes: 64 << 20, profile: Profile::GgmlCuda, ..defaults }).unwrap();
    let commit = |end: &dyn Fn([Batch; 2])| {
        let mut session = started(&provider);
        let batches = [&ROWS[..1], &ROWS[1..]].map(|rows| {
            let batch = provider.begin_batch(rows).unwrap();
            call_hooks(&provider, &batch, rows, None);
            batch
        });
        assert!(session.sample(&vec![0.0; provider.layout().shape.tokens]).unwrap().done);
        end(batches);
        session.commit(Default::default()).map_or_else(|error| error.to_string(), |_| "committed".into())
    };
    assert_eq!(commit(&|batches| batches.into_iter().for_each(|batch| batch.end(true))), "committed");
    assert!(commit(&|batches| batches.into_iter().rev().for_each(|batch| batch.end(true))).contains("out of order"));
    assert!(commit(&|[first, _]| first.end(true)).contains("a batch has not ended"));

    let stack = &provider.layout().stacks[0];
    let untagged = |[first, second]: [Batch; 2]| {
        assert!(second.records(stack.matrices[0], &ROWS[2..], &vec![0; stack.record.len()]).is_err());
        first.end(true);
        second.end(true);
    };
    assert!(commit(&untagged).contains("a matmul kernel that its numerics profile lacks"));
}
