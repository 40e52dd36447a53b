//! tonic's protobuf codec, with buffers that start small. `build.rs` makes every generated service
//! use it.

use std::marker::PhantomData;

use prost::Message;
use tonic::codec::BufferSettings;
use tonic_prost::{ProstDecoder, ProstEncoder};

/// Returns settings with which a buffer starts at 512 bytes, where tonic's default allocates 8 KiB
/// in each direction for every call. A larger message reserves its own size.
fn buffer_settings() -> BufferSettings {
    BufferSettings::new(512, 32 << 10)
}

/// Encodes messages of the type `Sent`, and decodes those of the type `Received`.
pub struct Codec<Sent, Received>(PhantomData<(Sent, Received)>);

impl<Sent, Received> Default for Codec<Sent, Received> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Sent, Received> tonic::codec::Codec for Codec<Sent, Received>
where
    Sent: Message + Send + 'static,
    Received: Message + Default + Send + 'static,
{
    type Encode = Sent;
    type Decode = Received;
    type Encoder = ProstEncoder<Sent>;
    type Decoder = ProstDecoder<Received>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(buffer_settings())
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::new(buffer_settings())
    }
}
