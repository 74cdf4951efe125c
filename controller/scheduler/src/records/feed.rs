//! A feed, with how its last fetch went.

use std::time::{Duration, Instant};

use stoker_model::names::{FeedName, Labels};
use stoker_plan::feed::{Format, Profiles};

#[derive(Clone)]
pub struct Feed {
    pub name: FeedName,
    /// Random. It tells this feed from an earlier one of its name.
    pub id: u64,
    pub uri: String,
    pub poll: Option<Duration>,
    pub max_random_wait: Duration,
    pub format: Format,
    /// Operators who are confined to nodes with these labels may deploy stacks that read it. `None` is for none.
    pub share: Option<Labels>,
    /// The digest of the last good document, and when that first came.
    pub good: Option<(String, i64)>,
    /// Why the last fetch gave no good document.
    pub error: String,
    /// Every profile that it has ever had.
    pub seen: Profiles,
    /// When the latest fetch began, and when it ended by the time of day.
    pub fetched: Option<(Instant, i64)>,
}

impl std::fmt::Debug for Feed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Feed").field("name", &self.name).finish_non_exhaustive()
    }
}
