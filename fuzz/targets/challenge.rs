//! libFuzzer on [`commitllm_fuzz::challenge`].
#![no_main]

use commitllm_fuzz::challenge::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
