//! The entry point that the fuzzer in `fuzz/` runs.

use despina_bus::Card;
use despina_core::Event;
use despina_plane::Descriptor;
use despina_proto::cluster as message;
use prost::Message;

use crate::{secret::Secret, wire};

/// Parses the same bytes as each kind of message that members send one another.
pub fn cluster_messages(data: &[u8]) {
    if let Ok(request) = message::CallRequest::decode(data) {
        let _ = wire::unpack_content(request.content.unwrap_or_default());
        if let Some(resumption) = request.resumption {
            let _ = wire::unpack_resumption(resumption);
        }
    }
    if let Ok(Ok(Some(response))) = message::CallEvent::decode(data).map(wire::unpack_event) {
        // The responses are compared as bytes, since NaN equals nothing.
        let pack = |response| wire::pack_event(Event::Response(response)).encode_to_vec();
        let packed = pack(response);
        let event = message::CallEvent::decode(&packed[..]).expect("we wrote it");
        let again = wire::unpack_event(event);
        assert_eq!(again.map(|response| response.map(pack)), Ok(Some(packed)));
    }
    if let Ok(card) = serde_json::from_slice::<Card>(data) {
        assert_eq!(Secret::new(b"not the sender's").token_for(&card), None);
    }
    if let Ok(descriptor) = String::from_utf8_lossy(data).parse::<Descriptor>() {
        let again = descriptor.to_string().parse::<Descriptor>();
        assert_eq!(again.ok().filter(|parsed| *parsed != descriptor), None);
    }
}
