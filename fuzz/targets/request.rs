//! libFuzzer on [`commitllm_fuzz::request`].
#![no_main]

use commitllm_fuzz::request::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
