//! Any text as a reply in each protocol, whole and a line at a time. What is read is then sent back.
#![no_main]

use std::sync::Arc;

use depute_core::wire::{Decoder, Encoder, Protocol, Target, read_error};
use depute_core::{Brief, Message, Request};

libfuzzer_sys::fuzz_target!(|text: &str| {
    read_error(Some(400), text);
    for protocol in [Protocol::Chat, Protocol::Responses, Protocol::Anthropic] {
        let (model, maker, dialect, extra_body) = Default::default();
        let target = Arc::new(Target { model, maker, protocol, dialect, extra_body });
        let mut encoder = Encoder::default();
        let [mut whole, mut streamed] = [(); 2].map(|()| Decoder::new(&target, &encoder));
        let mut events = text.lines().map(|line| line.trim_start_matches("data:"));
        let broken = events.try_for_each(|data| streamed.event(None, data, &mut |_| ()).map(drop));
        let unread = whole.whole(text);
        for reply in
            [whole.finish(unread.err()), streamed.finish(broken.err())].into_iter().flatten()
        {
            let results =
                (!reply.calls.is_empty()).then(|| Message::results(vec!["ok"; reply.calls.len()]));
            let last = results.unwrap_or(Message::user("More"));
            let messages = vec![Message::user("Go"), Message::assistant(reply), last];
            if let Ok(body) = encoder.encode(&target, &Request::new(Brief::default(), messages)) {
                depute::serde_json::from_slice::<depute::serde::de::IgnoredAny>(&body).unwrap();
            }
        }
    }
});
