//! Whatever parses as a connection manager's message is written back the same, and can be refused.

#![no_main]

use adverb_wire::cm::Mad;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(mad) = Mad::parse(&Mad::packet(), bytes) {
        // A refusal that could be refused would bounce between two hosts for ever.
        let refusal = mad.refusal().map(|refusal| Mad::parse(&Mad::packet(), &refusal.encode()));
        assert!(refusal.is_none_or(|refusal| refusal.unwrap().refusal().is_none()));
        assert_eq!(Mad::parse(&Mad::packet(), &mad.encode()), Ok(mad));
    }
});
