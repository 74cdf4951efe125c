//! Prost's codec, with small buffers and with padding.
//!
//! The buffers grow with a message, and each node's stream holds two while it is idle.
//!
//! The h2 crate closes a whole connection once a few thousand small DATA frames wait to be read, though flow control
//! has allowed them. Any stream of short messages towards a busy reader gets there. So each short message is padded to a
//! size that h2 does not count, and a busy reader makes the sender wait instead. A relaying controller passes frames on as they are.

use std::marker::PhantomData;

use prost::Message;
use prost::bytes::BufMut;
use prost::encoding::{WireType, encode_key, encode_varint};
use tonic::Status;
use tonic::codec::{BufferSettings, EncodeBuf, Encoder};
use tonic_prost::{ProstCodec, ProstDecoder};

/// A buffer's first size, and how much is gathered before it is sent, in bytes.
const FIRST_BUFFER: usize = 512;
const GATHERED: usize = 32 << 10;

/// h2 counts the frames that have fewer bytes than this.
const SMALL_FRAME: usize = 256;

/// The highest field number that Protocol Buffers allow. No message declares it, so every reader skips it.
const PADDING_FIELD: u32 = (1 << 29) - 1;

pub struct Codec<Out, In>(PhantomData<(Out, In)>);

impl<Out, In> Default for Codec<Out, In> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Out: Message + Send + 'static, In: Message + Default + Send + 'static> tonic::codec::Codec for Codec<Out, In> {
    type Encode = Out;
    type Decode = In;
    type Encoder = PaddingEncoder<Out>;
    type Decoder = ProstDecoder<In>;

    fn encoder(&mut self) -> Self::Encoder {
        PaddingEncoder(PhantomData)
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<Out, In>::raw_decoder(BufferSettings::new(FIRST_BUFFER, GATHERED))
    }
}

pub struct PaddingEncoder<Out>(PhantomData<Out>);

impl<Out: Message> Encoder for PaddingEncoder<Out> {
    type Item = Out;
    type Error = Status;

    fn encode(&mut self, message: Out, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        let length = message.encoded_len();
        buffer.reserve(length);
        message.encode(buffer).map_err(|error| Status::internal(error.to_string()))?;
        if length < SMALL_FRAME {
            let padding = SMALL_FRAME - length;
            encode_key(PADDING_FIELD, WireType::LengthDelimited, buffer);
            encode_varint(padding as u64, buffer);
            buffer.put_bytes(0, padding);
        }
        Ok(())
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(FIRST_BUFFER, GATHERED)
    }
}
