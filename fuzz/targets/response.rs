//! libFuzzer on [`commitllm_fuzz::response`].
#![no_main]

use commitllm_fuzz::response::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
