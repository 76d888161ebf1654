//! libFuzzer on [`commitllm_fuzz::bundle`].
#![no_main]

use commitllm_fuzz::bundle::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
