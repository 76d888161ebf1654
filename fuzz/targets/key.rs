//! libFuzzer on [`commitllm_fuzz::key`].
#![no_main]

use commitllm_fuzz::key::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
