//! Stoker's gRPC API. The `.proto` files are its reference.
//!
//! A node's messages are converted to the types of `stoker_model` as they arrive, and back as they leave.

#![allow(clippy::large_enum_variant, reason = "generated code")]

mod codec;
mod convert;
pub mod fingerprint;

tonic::include_proto!("stoker.v1");

/// The `.proto` files, as an encoded `FileDescriptorSet`.
pub const DESCRIPTOR: &[u8] = tonic::include_file_descriptor_set!("descriptor");

/// The name in every controller's certificate. Clients expect it, whatever address they dial.
pub const SERVER_NAME: &str = "controller.stoker.internal";

/// What the text of a [`JoinToken`] starts with.
pub const TOKEN_PREFIX: &str = "stoker1_";

/// The largest message that either side accepts after authentication, in bytes.
pub const MAX_MESSAGE: usize = 64 << 20;

macro_rules! opaque {
    ($($message:ident),*) => {$(
        impl std::fmt::Debug for $message {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        }
    )*};
}

opaque!(
    BackupPart,
    Feed,
    Webhook,
    CreateTokenResponse,
    DeployRequest,
    EnrolRequest,
    Finding,
    JoinToken,
    Shell,
    Log,
    OutputsResponse,
    Report,
    RevokeTokenRequest,
    SignInLink,
    ReadFilePart,
    WriteFilePart,
    TransferReply,
    TransferRequest,
    Step
);
