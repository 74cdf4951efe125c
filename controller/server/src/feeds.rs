//! Fetches feeds, and answers for them.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use stoker_model::names::{Labels, show_labels};
use stoker_model::random;
use stoker_plan::feed::{Document, Format, MAX_DOCUMENT, Profiles};
use stoker_proto::{
    DiskProfile, FeedFormat, FeedList, FeedRequest, FeedShare, ShareFeedRequest, TranslateRequest, WatchProfilesRequest,
};
use stoker_scheduler::records::Feed;
use stoker_scheduler::{Command, Fetch, Refusal, Scheduler};
use tonic::Status;

use super::access::{Audit, Call};
use super::cluster::Leadership;
use super::engine::Engine;
use super::http;
use super::status::{check_labels, internal, invalid, refused, stopping};

const REDIRECTS: u32 = 5;

fn file_path(uri: &str) -> Option<&str> {
    Some(uri.strip_prefix("file://").unwrap_or(uri)).filter(|path| path.starts_with('/'))
}

/// It blocks. An error is a cause.
fn fetch(feed: &Feed) -> Result<Document, String> {
    let source: Box<dyn Read> = match file_path(&feed.uri) {
        Some(path) => {
            // So that a pipe does not hold the feed up for good.
            let file = std::fs::File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path);
            Box::new(file.map_err(|error| format!("cannot read it: {error}"))?)
        }
        None => Box::new(http::succeeded(http::client(&feed.uri, REDIRECTS).get(&feed.uri).call())?.into_reader()),
    };
    let mut bytes = Vec::new();
    source.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes).map_err(|error| format!("cannot read it: {error}"))?;
    if bytes.len() as u64 > MAX_DOCUMENT {
        return Err(format!("it is over {} MiB", MAX_DOCUMENT >> 20));
    }
    Document::parse(&bytes, feed.format)
}

fn show(feed: &Feed, scheduler: &Scheduler) -> stoker_proto::Feed {
    let active: BTreeSet<_> = scheduler
        .feeds()
        .document(feed)
        .into_iter()
        .flat_map(|document| document.profiles(None))
        .map(|(name, _)| name)
        .collect();
    let readers = scheduler.stacks().filter(|stack| stack.record.reconcile.feeds.contains_key(&feed.name));
    stoker_proto::Feed {
        name: feed.name.to_string(),
        uri: http::shown(&feed.uri),
        poll_ms: feed.poll.map(|poll| poll.as_millis() as u64),
        max_random_wait_ms: feed.max_random_wait.as_millis() as u64,
        format: if feed.format == Format::Data { FeedFormat::Data } else { FeedFormat::DiskProfiles }.into(),
        error: feed.error.clone(),
        changed_at: feed.good.as_ref().map(|(_, at)| *at),
        fetched_at: feed.fetched.map(|(_, at)| at),
        document: String::new(),
        inactive: feed.seen.keys().filter(|name| !active.contains(name)).cloned().collect(),
        share: feed.share.clone().map(|labels| FeedShare { labels }),
        stacks: readers.map(|stack| stack.record.name.to_string()).collect(),
    }
}

fn read_share(share: Option<FeedShare>) -> Result<Option<Labels>, Status> {
    let labels = share.map(|share| share.labels);
    labels.iter().try_for_each(check_labels)?;
    Ok(labels)
}

/// The active profiles that select the node, and the feed's longest random wait.
fn profiles_of(scheduler: &Scheduler, feed: &str, node: &str) -> Result<(Profiles, Duration), Refusal> {
    let feed = scheduler.feeds().get(feed)?;
    let labels = &scheduler.fleet().enrolled(node)?.record.labels;
    if feed.format != Format::DiskProfiles {
        return Err(Refusal::Invalid(format!("the feed {} does not have the format disk-profiles", feed.name)));
    }
    let profiles = scheduler.feeds().document(feed).into_iter().flat_map(|document| document.profiles(Some(labels)));
    Ok((profiles.map(|(name, profile)| (name.clone(), profile.clone())).collect(), feed.max_random_wait))
}

#[derive(Clone)]
pub struct Feeds {
    pub engine: Engine,
    pub audit: Audit,
    pub leadership: Leadership,
}

impl Feeds {
    /// One that is read once has been, unless the controller stopped just then.
    pub async fn resume(&self) -> Result<(), Status> {
        let feeds = self.engine.look(|scheduler| Vec::from_iter(scheduler.feeds().iter().cloned())).await?;
        for feed in
            feeds.into_iter().filter(|feed| feed.poll.is_some() || (feed.good.is_none() && feed.error.is_empty()))
        {
            self.leadership.spawn_in_term(self.clone().poll(feed, Duration::ZERO));
        }
        Ok(())
    }

    /// Until the feed is removed.
    async fn poll(self, feed: Feed, first_pause: Duration) {
        let mut pause = Some(first_pause);
        while let Some(due) = pause {
            tokio::time::sleep(due).await;
            let name = feed.name.clone();
            let id = feed.id;
            if let Ok(false) =
                self.engine.look(move |scheduler| scheduler.feeds().get(&name).is_ok_and(|feed| feed.id == id)).await
            {
                return;
            }
            // It fails only while nothing can be stored, and the next poll makes up for that.
            let _ = self.fetch_feed(feed.clone()).await;
            pause = feed.poll;
        }
    }

    async fn fetch_feed(&self, feed: Feed) -> Result<(), Status> {
        let name = feed.name.clone();
        let id = feed.id;
        let began = Instant::now();
        let document = tokio::task::spawn_blocking(move || fetch(&feed)).await.map_err(internal)?;
        self.engine.command(Command::FeedFetched(Fetch { feed: name, id, began, document })).await.map(drop)
    }

    pub async fn add(&self, call: Call, given: stoker_proto::Feed) -> Result<stoker_proto::Feed, Status> {
        if file_path(&given.uri).is_none() && !http::is_url(&given.uri) {
            return Err(invalid("a feed's URI is http://…, https://… or an absolute path"));
        }
        if given.poll_ms == Some(0) {
            return Err(invalid("the time between polls must be above zero"));
        }
        let feed = Feed {
            name: given.name.parse().map_err(invalid)?,
            id: u64::from_le_bytes(random().map_err(internal)?),
            poll: given.poll_ms.map(Duration::from_millis),
            max_random_wait: Duration::from_millis(given.max_random_wait_ms),
            format: if given.format() == FeedFormat::Data { Format::Data } else { Format::DiskProfiles },
            uri: given.uri,
            share: read_share(given.share)?,
            good: None,
            error: String::new(),
            seen: Profiles::new(),
            fetched: None,
        };
        // A task of its own, so that a feed that was added is polled though its caller has gone.
        let feeds = self.clone();
        let stored = feed.clone();
        let added = tokio::spawn(async move {
            feeds.audit.change(&call, "", Command::AddFeed(Box::new(stored))).await?;
            if let Some(poll) = feed.poll {
                feeds.leadership.spawn_in_term(feeds.clone().poll(feed.clone(), poll));
            }
            feeds.fetch_now(feed).await
        });
        added.await.map_err(internal)?
    }

    pub async fn list(&self) -> Result<FeedList, Status> {
        let list = |scheduler: &Scheduler| scheduler.feeds().iter().map(|feed| show(feed, scheduler)).collect();
        Ok(FeedList { feeds: self.engine.look(list).await? })
    }

    pub async fn share(&self, call: &Call, ShareFeedRequest { feed, share }: ShareFeedRequest) -> Result<(), Status> {
        let share = read_share(share)?;
        let detail = share.as_ref().map_or("with nobody".into(), |labels| format!("with {{{}}}", show_labels(labels)));
        self.audit.change(call, &detail, Command::ShareFeed { name: feed, share }).await.map(drop)
    }

    pub async fn remove(&self, call: &Call, name: String) -> Result<(), Status> {
        self.audit.change(call, "", Command::RemoveFeed(name)).await.map(drop)
    }

    pub async fn refresh(&self, call: &Call, name: String) -> Result<stoker_proto::Feed, Status> {
        let feed = self.engine.look(move |scheduler| scheduler.feeds().get(&name).cloned()).await?.map_err(refused)?;
        self.audit.note(call, "").await;
        self.fetch_now(feed).await
    }

    /// Gives the feed as it is afterwards.
    async fn fetch_now(&self, feed: Feed) -> Result<stoker_proto::Feed, Status> {
        let name = feed.name.clone();
        self.fetch_feed(feed).await?;
        let shown = move |scheduler: &Scheduler| scheduler.feeds().get(&name).map(|feed| show(feed, scheduler));
        self.engine.look(shown).await?.map_err(refused)
    }

    pub async fn show_with_document(
        &self,
        FeedRequest { feed, node }: FeedRequest,
    ) -> Result<stoker_proto::Feed, Status> {
        let found = self.engine.look(move |scheduler| {
            let feed = scheduler.feeds().get(&feed)?;
            let node = (!node.is_empty()).then(|| scheduler.fleet().enrolled(&node)).transpose()?;
            let view =
                scheduler.feeds().document(feed).map(|document| document.view(node.map(|node| &node.record.labels)));
            Ok::<_, Refusal>((show(feed, scheduler), view))
        });
        let (shown, view) = found.await?.map_err(refused)?;
        Ok(stoker_proto::Feed { document: view.map(|view| view.to_string()).unwrap_or_default(), ..shown })
    }

    pub async fn translate(
        &self,
        TranslateRequest { feed, node, profile }: TranslateRequest,
    ) -> Result<DiskProfile, Status> {
        let unknown =
            Status::not_found(format!("the feed {feed} has no active profile {profile:?} that selects {node}"));
        let (mut profiles, _) =
            self.engine.look(move |scheduler| profiles_of(scheduler, &feed, &node)).await?.map_err(refused)?;
        let profile = profiles.remove(&profile).ok_or(unknown)?;
        let volume_capabilities = serde_json::to_string(&profile.volume_capabilities).map_err(internal)?;
        Ok(DiskProfile { volume_capabilities, create_parameters: profile.create_parameters })
    }

    pub async fn await_profiles(
        &self,
        WatchProfilesRequest { feed, node, known }: WatchProfilesRequest,
    ) -> Result<Vec<String>, Status> {
        let mut changes = self.engine.changes();
        let known = BTreeSet::from_iter(known);
        let mut has_waited = false;
        loop {
            let feed = feed.clone();
            let node = node.clone();
            let (profiles, longest) =
                self.engine.look(move |scheduler| profiles_of(scheduler, &feed, &node)).await?.map_err(refused)?;
            if profiles.keys().eq(&known) {
                changes.changed().await.map_err(|_| stopping())?;
                has_waited = true;
            } else if std::mem::take(&mut has_waited) {
                let chance = f64::from(u32::from_le_bytes(random().map_err(internal)?)) / f64::from(u32::MAX);
                tokio::time::sleep(longest.mul_f64(chance)).await;
            } else {
                return Ok(profiles.into_keys().collect());
            }
        }
    }
}
