//! A file, a folder, a link, a block in a file, or the absence of them all.

use serde::{Deserialize, Serialize};

use super::claim::Claim;
use super::notify::Notify;

#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Serialize)]
pub struct File {
    /// Absolute and normalised.
    pub path: String,
    pub form: Form,
    /// A mode, owner or group that is not given stays as it is on the node.
    pub mode: Option<u32>,
    pub owner: String,
    pub group: String,
    /// Its content is never sent back for a diff.
    pub secret: bool,
    /// It is a secret block, and `mode` is only the default for secrets. The node then refuses to tighten a file that
    /// others use.
    pub mode_is_implied: bool,
    /// It is written only if nothing is at its path, and is then left alone.
    pub initial: bool,
    /// A command that must accept the new content before that is put in place. `%s` stands for a file that holds it.
    pub validate: Vec<String>,
    pub notify: Notify,
}

#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Serialize)]
pub enum Form {
    Content(#[serde(with = "serde_bytes")] Vec<u8>),
    Blob(Blob),
    Download(Download),
    Block(Block),
    /// With the link's target.
    Link(String),
    Directory,
    Absent,
    /// In a rehearsal, a `source` that depends on an output. On a node, a form that only a newer controller knows.
    #[default]
    Unknown,
}

/// The bytes of a `source` file, kept on the controller.
#[derive(Clone, Debug, Default, Deserialize, Hash, Eq, PartialEq, Serialize)]
pub struct Blob {
    /// SHA-256, in lower-case hexadecimal.
    pub digest: String,
    pub size: u64,
}

impl Blob {
    /// Such blobs are fetched many at a time.
    pub fn is_small(&self) -> bool {
        self.size < 256 << 10
    }
}

/// Bytes that the node fetches by itself.
#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Serialize)]
pub struct Download {
    pub url: String,
    /// SHA-256, in lower-case hexadecimal.
    pub digest: String,
}

/// A marked section of a file that others write too.
#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Serialize)]
pub struct Block {
    pub marker: String,
    /// What starts a comment in that file.
    pub comment: String,
    pub text: String,
}

impl Form {
    /// That of a blob or a download, of which the node keeps a copy.
    pub fn stored_digest(&self) -> Option<&str> {
        match self {
            Self::Blob(Blob { digest, .. }) | Self::Download(Download { digest, .. }) => Some(digest),
            _ => None,
        }
    }

    /// Whether it gives a regular file all of its content.
    pub fn is_whole_file(&self) -> bool {
        matches!(self, Self::Content(_) | Self::Blob(_) | Self::Download(_))
    }
}

impl File {
    pub(super) fn claim(&self) -> Claim {
        let path = self.path.clone();
        let mode = self.mode.map(|mode| format!("{mode:o}")).unwrap_or_default();
        let attributes = [mode, self.owner.clone(), self.group.clone()];
        match &self.form {
            Form::Directory => Claim::Folder { path, attributes },
            Form::Block(block) => Claim::Block { path, marker: block.marker.clone(), attributes },
            _ => Claim::Path(path),
        }
    }

    pub(super) fn leave_blank(&mut self) {
        match &mut self.form {
            Form::Content(content) => *content = Vec::new(),
            Form::Block(block) => block.text = String::new(),
            _ => {}
        }
    }
}
