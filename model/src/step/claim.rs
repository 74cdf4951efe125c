//! What a step owns on a node, and what two steps may share.

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Claim {
    Path(String),
    Folder {
        path: String,
        attributes: Attributes,
    },
    Block {
        path: String,
        marker: String,
        attributes: Attributes,
    },
    /// A unit whose file the step writes.
    OwnUnit(String),
    InstalledUnit {
        name: String,
        stopped: bool,
    },
}

/// Mode, owner and group. Each is empty where the step does not set it.
pub type Attributes = [String; 3];

impl Claim {
    /// The path or the unit.
    pub fn subject(&self) -> &str {
        match self {
            Self::Path(subject) | Self::OwnUnit(subject) => subject,
            Self::Folder { path, .. } | Self::Block { path, .. } => path,
            Self::InstalledUnit { name, .. } => name,
        }
    }

    /// What is claimed, whatever is said about it: the subject, and a block's marker.
    pub fn place(&self) -> (&str, &str) {
        (self.subject(), if let Self::Block { marker, .. } = self { marker } else { "" })
    }

    /// For two claims on one subject: if they cannot both hold, how a sentence that names their owners ends.
    pub fn clash(&self, other: &Self) -> Option<&'static str> {
        let disagree =
            |a: &Attributes, b: &Attributes| a.iter().zip(b).any(|(a, b)| !a.is_empty() && !b.is_empty() && a != b);
        match (self, other) {
            (Self::Block { marker: a, .. }, Self::Block { marker: b, .. }) if a == b => Some(" with the same marker"),
            (Self::Folder { attributes: a, .. }, Self::Folder { attributes: b, .. })
            | (Self::Block { attributes: a, .. }, Self::Block { attributes: b, .. }) => {
                disagree(a, b).then_some(" and disagree on its mode or owner")
            }
            (Self::InstalledUnit { stopped: a, .. }, Self::InstalledUnit { stopped: b, .. }) => {
                (a != b).then_some(" and disagree on its state")
            }
            _ => Some(""),
        }
    }
}
