//! Generates the API's code with protox, so that building needs no `protoc`.

use protox::prost_reflect::prost::Message;

const FILES: [&str; 9] = ["agent", "backup", "enrolment", "event", "feed", "job", "operator", "team", "transfer"];

/// Messages that can hold a secret. `src/lib.rs` gives each a `Debug` that shows no field.
const OPAQUE: [&str; 19] = [
    "BackupPart",
    "Feed",
    "Webhook",
    "CreateTokenResponse",
    "DeployRequest",
    "EnrolRequest",
    "Finding",
    "JoinToken",
    "Log",
    "OutputsResponse",
    "Report",
    "RevokeTokenRequest",
    "Shell",
    "SignInLink",
    "Step",
    "ReadFilePart",
    "WriteFilePart",
    "TransferReply",
    "TransferRequest",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=stoker");
    let descriptor = protox::compile(FILES.map(|name| format!("stoker/v1/{name}.proto")), ["."])?;
    std::fs::write(std::env::var("OUT_DIR")? + "/descriptor.bin", descriptor.encode_to_vec())?;
    tonic_prost_build::configure()
        // Ordered maps make a message's encoding, and so its fingerprint, repeatable.
        .btree_map(".")
        // The controller sends the same chunk to many nodes.
        .bytes(".stoker.v1.Chunk.data")
        .codec_path("crate::codec::Codec")
        .skip_debug(OPAQUE.map(|name| format!(".stoker.v1.{name}")))
        .compile_fds(descriptor)?;
    Ok(())
}
