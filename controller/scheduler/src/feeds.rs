//! The feeds, and the documents that they and the stacks are at.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use stoker_model::names::{FeedName, Labels, StackName, selects};
use stoker_plan::Plan;
use stoker_plan::feed::{Document, Documents};

pub use super::records::Feed;
use super::records::Record;
use super::{AccessScope, Refusal, Scheduler, World, bounded};

impl Feed {
    fn accepts(&self, document: Document) -> Result<Document, String> {
        let altered = document
            .profiles(None)
            .find(|(name, new)| self.seen.get(*name).is_some_and(|old| !old.means_the_same(new)));
        match altered.map(|(name, _)| name.clone()) {
            Some(name) => Err(format!(
                "it changes the profile {name:?}, and a profile can never change; give the new one another name"
            )),
            None => Ok(document),
        }
    }
}

impl World {
    /// The digests of the documents for a run of the plan: those that are `kept`, and otherwise the latest.
    pub(super) fn pin_feeds(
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

    pub(super) fn documents(&self, pins: &BTreeMap<FeedName, String>) -> Documents {
        pins.iter().filter_map(|(name, digest)| Some((name.clone(), self.documents.get(digest)?.clone()))).collect()
    }

    pub(super) fn drop_unused_documents(&mut self) {
        let latest = self.feeds.values().filter_map(|feed| feed.good.as_ref().map(|(digest, _)| digest));
        let pins =
            self.stacks.values().flat_map(|stack| [&stack.record.reconcile.feeds, &stack.record.reconcile.good_feeds]);
        let used: BTreeSet<_> = pins.flat_map(BTreeMap::values).chain(latest).collect();
        let unused = self.documents.extract_if(.., |digest, _| !used.contains(digest));
        self.effects.records.extend(unused.map(|(digest, _)| Record::Document(digest, None)));
    }
}

impl Scheduler {
    pub fn feeds(&self) -> impl Iterator<Item = &Feed> {
        self.world.feeds.values()
    }

    pub fn feed(&self, name: &str) -> Result<&Feed, Refusal> {
        self.world
            .feeds
            .get(name)
            .ok_or_else(|| Refusal::Unknown(format!("there is no feed {name}; `controller feed list` shows them")))
    }

    /// Its last good one.
    pub fn document(&self, feed: &Feed) -> Option<&Arc<Document>> {
        self.world.documents.get(&feed.good.as_ref()?.0)
    }

    pub fn readers(&self, feed: &str) -> impl Iterator<Item = &StackName> {
        self.stacks()
            .filter(move |stack| stack.record.reconcile.feeds.contains_key(feed))
            .map(|stack| &stack.record.name)
    }

    pub fn add_feed(&mut self, feed: Feed) -> Result<(), Refusal> {
        if self.world.feeds.contains_key(&feed.name) {
            return Err(Refusal::Invalid(format!("there is a feed {} already; remove it first", feed.name)));
        }
        self.world.store(Record::Feed(feed.name.clone(), Some(feed.clone())));
        self.world.feeds.insert(feed.name.clone(), feed);
        Ok(())
    }

    pub fn share_feed(&mut self, name: &str, share: Option<Labels>) -> Result<(), Refusal> {
        let feed = Feed { share, ..self.feed(name)?.clone() };
        self.world.store(Record::Feed(feed.name.clone(), Some(feed.clone())));
        self.world.feeds.insert(feed.name.clone(), feed);
        Ok(())
    }

    /// A template can print what it reads. The refusal is the same whether or not the feed exists.
    pub(super) fn may_read_feeds(&self, access: &AccessScope, plan: &Plan) -> Result<(), Refusal> {
        let is_shared = |name: &FeedName| {
            let share = self.world.feeds.get(name).and_then(|feed| feed.share.as_ref());
            share.is_some_and(|share| selects(share, &access.0))
        };
        match plan.feeds.iter().find(|name| !access.is_whole() && !is_shared(name)) {
            Some(name) => Err(access.refuse(format!(
                "no feed {name} is shared with you; an admin can share it with `controller feed share`"
            ))),
            None => Ok(()),
        }
    }

    /// The stacks that read it keep the document that they have.
    pub fn remove_feed(&mut self, name: &str) -> Result<(), Refusal> {
        let name = self.feed(name)?.name.clone();
        self.world.feeds.remove(&name);
        self.world.store(Record::Feed(name, None));
        self.world.drop_unused_documents();
        Ok(())
    }

    /// Takes in what a fetch of that feed gave, unless one that `began` later has already ended.
    pub fn feed_fetched(&mut self, (name, id): (&FeedName, u64), began: Instant, fetched: Result<Document, String>) {
        let now = self.world.now.wall;
        let world = &mut self.world;
        let is_current = |feed: &&mut Feed| feed.id == id && feed.fetched.is_none_or(|(other, _)| other <= began);
        let Some(feed) = world.feeds.get_mut(name).filter(is_current) else { return };
        feed.fetched = Some((began, now));
        let (kind, message) = match fetched.and_then(|document| feed.accepts(document)).map_err(bounded) {
            Err(error) if error == feed.error => return,
            Err(error) => {
                feed.error = error;
                ("feed.failed", format!("the feed {name} gave no good document: {}", feed.error))
            }
            Ok(document) => {
                let digest = document.digest();
                let had_failed = !std::mem::take(&mut feed.error).is_empty();
                if feed.good.as_ref().is_some_and(|(good, _)| *good == digest) {
                    return world
                        .effects
                        .records
                        .extend(had_failed.then(|| Record::Feed(name.clone(), Some(feed.clone()))));
                }
                feed.seen.extend(document.profiles(None).map(|(name, profile)| (name.clone(), profile.clone())));
                feed.good = Some((digest.clone(), now));
                let document = world.documents.entry(digest.clone()).or_insert(Arc::new(document)).clone();
                world.effects.records.push(Record::Document(digest, Some(document)));
                ("feed.changed", format!("the feed {name} has a new document"))
            }
        };
        world.effects.records.push(Record::Feed(name.clone(), Some(feed.clone())));
        world.emit(kind, &[("feed", name)], message);
        world.drop_unused_documents();
    }
}
