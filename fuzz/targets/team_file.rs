//! Any text as a team file. Building one starts no program, since MCP is off.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = depute::TeamFile::parse(text, "team.yaml").and_then(|file| file.build());
});
