//! libFuzzer on [`commitllm_fuzz::gguf`].
#![no_main]

use commitllm_fuzz::gguf::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
