//! libFuzzer on [`commitllm_fuzz::template`].
#![no_main]

use commitllm_fuzz::template::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
