#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| despina_fuzz::tool_calls(data));
