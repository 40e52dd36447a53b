//! What `fuzz/` runs.

use despina_bus::Card;
use despina_core::Event;
use despina_plane::Descriptor;
use despina_proto::cluster as message;
use prost::Message;

use crate::{secret::Secret, wire, wire_resume};

/// The same bytes as each thing that members send one another.
pub fn cluster_messages(data: &[u8]) {
    if let Ok(task) = message::Task::decode(data) {
        let _ = wire::unpack(task.content.unwrap_or_default());
        let _ = task.resumption.map(wire_resume::unpack_resumption);
    }
    if let Ok(Ok(Some(response))) = message::Event::decode(data).map(wire::unpack_event) {
        // As bytes, since NaN equals nothing.
        let pack = |response| wire::pack_event(Event::Response(response)).encode_to_vec();
        let packed = pack(response);
        let again = wire::unpack_event(message::Event::decode(&packed[..]).expect("we wrote it"));
        assert_eq!(again.map(|it| it.map(pack)), Ok(Some(packed)));
    }
    if let Ok(card) = serde_json::from_slice::<Card>(data) {
        assert_eq!(Secret::new(b"not the sender's").token_for(&card), None);
    }
    if let Ok(descriptor) = String::from_utf8_lossy(data).parse::<Descriptor>() {
        let again = descriptor.to_string().parse::<Descriptor>();
        assert_eq!(again.ok().filter(|it| *it != descriptor), None);
    }
}
