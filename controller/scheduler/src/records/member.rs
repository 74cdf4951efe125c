//! One node in one stack: its state, whether it has the stack's last run, and its index in each group.

use std::collections::BTreeMap;

use stoker_model::names::{GroupName, NodeName};

/// For each group that has any, its members and their indexes.
pub type Membership = BTreeMap<GroupName, BTreeMap<NodeName, u32>>;

/// A node has one for as long as any of its fields differs from the default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MemberRecord {
    pub state: MemberState,
    pub sync: SyncState,
    pub groups: BTreeMap<GroupName, Indexes>,
    pub drains: Vec<Drain>,
}

/// A balancer has taken the node out of traffic, or may have. It is stored before the `drain` script is sent, and
/// dropped when `resume` has succeeded.
#[derive(Clone, Debug, PartialEq)]
pub struct Drain {
    /// The balancer's node, and what that calls its step.
    pub balancer: NodeName,
    pub step: String,
    /// The address that the script was given.
    pub address: String,
}

/// The node's index in a group, in each of the four memberships that [`crate::Members`] keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Indexes {
    pub current: Option<u32>,
    pub good: Option<u32>,
    pub agreed: Option<u32>,
    pub proposed: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MemberState {
    /// It is in none of the stack's groups.
    #[default]
    Outside,
    Member {
        tenure: Tenure,
        /// An operator wants a spare to take its place.
        awaits_replacement: bool,
    },
    /// A spare has taken its place. It joins no group until an operator's run has taken the stack off it.
    Replaced,
}

/// How far a member has proved itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tenure {
    /// An automatic run has added it, and it has yet to finish a run.
    Newcomer,
    /// A newcomer that has taken a member's place.
    NewSpare,
    /// A spare that has finished a run, and has not been healthy for long yet.
    OnProbation,
    Established,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemberEvent {
    /// An operator's run, or its rollback, has put it into a group.
    Added,
    /// An automatic run has put it into a group.
    JoinedByItself,
    /// It has taken a member's place.
    TookAPlace,
    /// A spare has taken its place.
    LostItsPlace,
    /// It is in no group any more.
    Left,
    /// A run has ended, and the node had finished all of its tasks.
    FinishedARun,
    /// It has been healthy for long enough, or an operator's run has succeeded.
    PassedProbation,
    ReplacementRequested,
    ReplacementCancelled,
    /// No step of the stack is left on it.
    Emptied,
}

impl MemberState {
    /// An event that does not apply to the state leaves it as it is.
    pub fn after(self, event: MemberEvent) -> Self {
        use MemberEvent::*;
        let new_member = |tenure| Self::Member { tenure, awaits_replacement: false };
        match (self, event) {
            (_, LostItsPlace) => Self::Replaced,
            (Self::Outside | Self::Replaced, Added) => new_member(Tenure::Established),
            (Self::Outside | Self::Replaced, JoinedByItself) => new_member(Tenure::Newcomer),
            (Self::Replaced, Emptied) | (Self::Member { .. }, Left) => Self::Outside,
            (Self::Outside | Self::Replaced, _) => self,
            (Self::Member { tenure, .. }, ReplacementRequested) => Self::Member { tenure, awaits_replacement: true },
            (Self::Member { tenure, .. }, ReplacementCancelled) => Self::Member { tenure, awaits_replacement: false },
            (Self::Member { tenure, awaits_replacement }, _) => {
                Self::Member { tenure: tenure.after(event), awaits_replacement }
            }
        }
    }

    pub fn is_member(self) -> bool {
        matches!(self, Self::Member { .. })
    }

    pub fn is_newcomer(self) -> bool {
        matches!(self, Self::Member { tenure: Tenure::Newcomer | Tenure::NewSpare, .. })
    }

    pub fn is_on_probation(self) -> bool {
        matches!(self, Self::Member { tenure: Tenure::NewSpare | Tenure::OnProbation, .. })
    }

    pub fn awaits_replacement(self) -> bool {
        matches!(self, Self::Member { awaits_replacement: true, .. })
    }
}

impl Tenure {
    fn after(self, event: MemberEvent) -> Self {
        use MemberEvent::*;
        match (self, event) {
            // A member that joins a further group has new steps to finish.
            (Self::Established, JoinedByItself) | (Self::NewSpare, PassedProbation) => Self::Newcomer,
            (Self::OnProbation, JoinedByItself) | (Self::Newcomer, TookAPlace) => Self::NewSpare,
            (Self::NewSpare, FinishedARun) => Self::OnProbation,
            (Self::Newcomer, FinishedARun) | (Self::OnProbation, PassedProbation) => Self::Established,
            _ => self,
        }
    }
}

/// How the node compares with the stack's last good run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SyncState {
    #[default]
    InSync,
    /// It missed that run, and catches up when it returns.
    Behind,
    /// It has had a later run, which the controller has lost in a restore. While any node is, nothing is done
    /// automatically.
    Ahead { generation: i64 },
}
