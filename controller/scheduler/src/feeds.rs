//! The feeds, and the documents that they and the stacks are at.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use stoker_model::names::{FeedName, Labels, selects};
use stoker_plan::Plan;
use stoker_plan::feed::{Document, Documents};

use super::effects::{Effects, Refusal};
use super::records::{EventKind, Feed, Record};
use super::{Now, bounded};

pub struct Feeds {
    feeds: BTreeMap<FeedName, Feed>,
    /// By digest: the feeds' last good ones, and those that stacks are at.
    documents: BTreeMap<String, Arc<Document>>,
}

/// What one fetch of a feed has given.
pub struct Fetch {
    pub feed: FeedName,
    /// As in the [`Feed`].
    pub id: u64,
    pub began: Instant,
    /// Or why there is none.
    pub document: Result<Document, String>,
}

impl Feeds {
    pub(crate) fn new(feeds: Vec<Feed>, documents: Vec<Document>) -> Self {
        Self {
            feeds: feeds.into_iter().map(|feed| (feed.name.clone(), feed)).collect(),
            documents: documents.into_iter().map(|document| (document.digest(), Arc::new(document))).collect(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Feed> {
        self.feeds.values()
    }

    pub fn get(&self, name: &str) -> Result<&Feed, Refusal> {
        let unknown = || Refusal::Unknown(format!("there is no feed {name}; `controller feed list` shows them"));
        self.feeds.get(name).ok_or_else(unknown)
    }

    /// The feed's last good document.
    pub fn document(&self, feed: &Feed) -> Option<&Arc<Document>> {
        self.documents.get(&feed.good.as_ref()?.0)
    }

    /// Whether operators who are confined to nodes with these labels may read the feed.
    pub(crate) fn is_shared_with(&self, name: &FeedName, labels: &Labels) -> bool {
        let share = self.feeds.get(name).and_then(|feed| feed.share.as_ref());
        share.is_some_and(|share| selects(share, labels))
    }

    /// The digests of the documents for a run of the plan: those that are `kept`, and otherwise the latest.
    pub(crate) fn pin(
        &self,
        plan: &Plan,
        kept: &BTreeMap<FeedName, String>,
    ) -> Result<BTreeMap<FeedName, String>, Refusal> {
        let pin = |name: &FeedName| match (kept.get(name), self.feeds.get(name)) {
            (Some(digest), _) | (_, Some(Feed { good: Some((digest, _)), .. })) => Ok((name.clone(), digest.clone())),
            (_, Some(feed)) => {
                Err(Refusal::NotNow(format!("the feed {name} has no good document yet: {}", feed.error)))
            }
            (_, None) => {
                Err(Refusal::Unknown(format!("the stack reads the feed {name}; add that with `controller feed add`")))
            }
        };
        plan.feeds.iter().map(pin).collect()
    }

    pub(crate) fn documents(&self, pins: &BTreeMap<FeedName, String>) -> Documents {
        pins.iter().filter_map(|(name, digest)| Some((name.clone(), self.documents.get(digest)?.clone()))).collect()
    }

    /// Keeps the documents with the `pinned` digests, and each feed's last good one.
    pub(crate) fn drop_documents_but<'a>(&mut self, pinned: impl Iterator<Item = &'a String>, effects: &mut Effects) {
        let mut used: BTreeSet<_> = pinned.collect();
        used.extend(self.feeds.values().filter_map(|feed| feed.good.as_ref().map(|(digest, _)| digest)));
        for (digest, _) in self.documents.extract_if(.., |digest, _| !used.contains(digest)) {
            effects.store(Record::Document(digest, None));
        }
    }

    pub(crate) fn add(&mut self, feed: Feed, effects: &mut Effects) -> Result<(), Refusal> {
        if self.feeds.contains_key(&feed.name) {
            return Err(Refusal::Invalid(format!("there is a feed {} already; remove it first", feed.name)));
        }
        self.put(feed, effects);
        Ok(())
    }

    pub(crate) fn share(&mut self, name: &str, share: Option<Labels>, effects: &mut Effects) -> Result<(), Refusal> {
        self.put(Feed { share, ..self.get(name)?.clone() }, effects);
        Ok(())
    }

    pub(crate) fn remove(&mut self, name: &str, effects: &mut Effects) -> Result<(), Refusal> {
        let name = self.get(name)?.name.clone();
        self.feeds.remove(&name);
        effects.store(Record::Feed(name, None));
        Ok(())
    }

    fn put(&mut self, feed: Feed, effects: &mut Effects) {
        effects.store(Record::Feed(feed.name.clone(), Some(feed.clone())));
        self.feeds.insert(feed.name.clone(), feed);
    }

    /// Gives the event, if the fetch is news. A fetch counts for nothing once one that began later has ended.
    pub(crate) fn take_fetch(&mut self, fetch: Fetch, now: Now, effects: &mut Effects) -> Option<(EventKind, String)> {
        let Fetch { feed: name, id, began, document } = fetch;
        let is_current = |feed: &&mut Feed| feed.id == id && feed.fetched.is_none_or(|(other, _)| other <= began);
        let feed = self.feeds.get_mut(&name).filter(is_current)?;
        feed.fetched = Some((began, now.wall));
        let event = match document.and_then(|document| refuse_altered_profiles(feed, document)).map_err(bounded) {
            Err(error) if error == feed.error => return None,
            Err(error) => {
                feed.error = error;
                Some((EventKind::FeedFailed, format!("the feed {name} gave no good document: {}", feed.error)))
            }
            Ok(document) => {
                let digest = document.digest();
                let is_new = feed.good.as_ref().is_none_or(|(good, _)| *good != digest);
                let had_failed = !std::mem::take(&mut feed.error).is_empty();
                if !is_new && !had_failed {
                    return None;
                }
                is_new.then(|| {
                    feed.seen.extend(document.profiles(None).map(|(name, profile)| (name.clone(), profile.clone())));
                    feed.good = Some((digest.clone(), now.wall));
                    let document = self.documents.entry(digest.clone()).or_insert(Arc::new(document));
                    effects.store(Record::Document(digest, Some(document.clone())));
                    (EventKind::FeedChanged, format!("the feed {name} has a new document"))
                })
            }
        };
        effects.store(Record::Feed(name, Some(feed.clone())));
        event
    }
}

fn refuse_altered_profiles(feed: &Feed, document: Document) -> Result<Document, String> {
    let altered =
        document.profiles(None).find(|(name, new)| feed.seen.get(*name).is_some_and(|old| !old.means_the_same(new)));
    match altered.map(|(name, _)| name.clone()) {
        Some(name) => Err(format!(
            "it changes the profile {name:?}, and a profile can never change; give the new one another name"
        )),
        None => Ok(document),
    }
}
