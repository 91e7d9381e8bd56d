//! Any bytes as a skill.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = std::env::temp_dir().join(format!("depute-fuzz-{}.md", std::process::id()));
    std::fs::write(&path, bytes).unwrap();
    let _ = depute::Skill::load(&path);
});
