//! The messages between a worker and its parent. Each is its length in four bytes, and then MessagePack. Both ends
//! are the same program, so the format has no versions.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stoker_model::bundle::Bundle;
use stoker_model::names::{GroupName, Labels, StackName};
use stoker_model::problem::Problem;
use stoker_plan::{Member, RenderContext, RenderReply, RenderTarget, StackFiles, StepResults};

use crate::input::{Compiled, DeclaredParams, Given, Missing};

#[derive(Deserialize, Serialize)]
pub enum Request {
    DeclaredParams(Bundle),
    Remember(Box<Remember>),
    /// The worker keeps the stack, for the renders that follow.
    Compile(Arc<StackFiles>),
    /// The worker asks its parent for the files.
    CompileDraft(Draft),
    /// `context` and `results` add to what the worker has. A new context starts afresh.
    Render {
        context: Option<Arc<RenderContext>>,
        results: Vec<Arc<StepResults>>,
        target: RenderTarget,
    },
}

/// A stack whose files are still on the operator's disk. The fields are as in [`crate::input::Input`].
#[derive(Deserialize, Serialize)]
pub struct Draft {
    pub main: String,
    pub name: Option<StackName>,
    pub given: Given,
    pub missing: Missing,
    pub environments: Vec<String>,
    pub select: Option<Labels>,
    pub cloud: stoker_model::bundle::CloudOptions,
    pub stage: String,
}

/// The arguments of [`crate::remember`].
#[derive(Deserialize, Serialize)]
pub struct Remember {
    pub new: StackFiles,
    pub current: Option<StackFiles>,
    pub members: BTreeMap<GroupName, Member>,
    pub seed: [u8; 32],
    pub trigger: Option<crate::input::Trigger>,
}

#[derive(Deserialize, Serialize)]
pub enum Reply {
    Params(DeclaredParams),
    Memory(String),
    Compiled(Box<Compiled>),
    Rendered(RenderReply),
    Problem(Problem),
    /// Not the answer yet: a call of [`crate::input::Sources`], whose result the parent sends.
    Read(Read),
}

#[derive(Deserialize, Serialize)]
pub enum Read {
    Text(String),
    Tree(String),
    Matching(String),
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    // With the fields' names, since some types leave a field out when it is empty.
    rmp_serde::encode::write_named(&mut frame, message).map_err(io::Error::other)?;
    let length = u32::try_from(frame.len() - 4).map_err(io::Error::other)?;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    Ok(frame)
}

/// `body` is a message without its length.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    rmp_serde::from_slice(body).map_err(io::Error::other)
}
