//! libFuzzer on [`commitllm_fuzz::opening`].
#![no_main]

use commitllm_fuzz::opening::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
