//! What a step owns on a node, and what two steps may share.

use std::collections::HashMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use stoker_proto::file::Form;
use stoker_proto::{Handover, handover, job};

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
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
    pub fn of(work: Option<&job::Work>) -> Vec<Self> {
        let Some(job::Work::Apply(step)) = work else { return Vec::new() };
        let files = step.files.iter().chain(step.services.iter().flat_map(|service| &service.files)).map(|file| {
            let path = file.path.clone();
            let mode = file.mode.map(|mode| format!("{mode:o}")).unwrap_or_default();
            let attributes = [mode, file.owner.clone(), file.group.clone()];
            match &file.form {
                Some(Form::Directory(_)) => Self::Folder { path, attributes },
                Some(Form::Block(block)) => Self::Block { path, marker: block.marker.clone(), attributes },
                _ => Self::Path(path),
            }
        });
        let units = step.services.iter().map(|service| {
            match service.files.iter().any(|file| file.path.ends_with(&format!("/{}", service.unit))) {
                true => Self::OwnUnit(service.unit.clone()),
                false => Self::InstalledUnit { name: service.unit.clone(), stopped: service.stopped },
            }
        });
        files.chain(units).collect()
    }

    /// The path or the unit.
    fn subject(&self) -> &str {
        match self {
            Self::Path(subject) | Self::OwnUnit(subject) => subject,
            Self::Folder { path, .. } | Self::Block { path, .. } => path,
            Self::InstalledUnit { name, .. } => name,
        }
    }

    /// What is claimed, whatever is said about it.
    pub fn place(&self) -> (&str, &str) {
        (self.subject(), if let Self::Block { marker, .. } = self { marker } else { "" })
    }

    pub fn handover(&self, to: &str) -> Handover {
        let (subject, marker) = self.place();
        let what = if let Self::OwnUnit(_) | Self::InstalledUnit { .. } = self {
            handover::What::Unit
        } else {
            handover::What::Path
        };
        Handover { to: to.into(), what: Some(what(subject.into())), marker: marker.into() }
    }

    /// For two claims on one subject: why they cannot both hold, if they cannot.
    fn clash(&self, other: &Self) -> Option<&'static str> {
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

#[derive(Clone, Copy, PartialEq)]
pub struct Owner<'a> {
    pub stack: &'a str,
    pub step: &'a str,
}

impl fmt::Display for Owner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the step {} of {}", self.step, self.stack)
    }
}

/// The claims on one node.
#[derive(Default)]
pub struct Register<'a>(HashMap<&'a str, Vec<(Owner<'a>, &'a Claim)>>);

impl<'a> Register<'a> {
    /// Adds claims that are already granted.
    pub fn grant(&mut self, owner: Owner<'a>, claims: &'a [Claim]) {
        claims.iter().for_each(|claim| self.0.entry(claim.subject()).or_default().push((owner, claim)));
    }

    /// Adds claims, unless one clashes with another. The error is a message that names both owners.
    pub fn apply(&mut self, owner: Owner<'a>, claims: &'a [Claim], node: &str) -> Result<(), String> {
        for claim in claims {
            let known = self.0.entry(claim.subject()).or_default();
            if let Some((other, why)) = known.iter().find_map(|(other, theirs)| Some((other, claim.clash(theirs)?))) {
                return Err(match *other == owner {
                    true => format!("{owner} has {} twice, among its files and as a service's", claim.subject()),
                    false => format!("{other} and {owner} both claim {} on {node}{why}", claim.subject()),
                });
            }
            known.push((owner, claim));
        }
        Ok(())
    }
}
