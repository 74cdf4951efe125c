//! `feed`.

use std::time::Duration;

use serde_json::{Value as Json, json};
use stoker_client::shown;
use stoker_model::names::{FeedName, show_labels};
use stoker_proto::{Feed, FeedFormat, FeedRequest, FeedShare, Nothing, ShareFeedRequest};

use super::client::Client;
use super::{Failure, Outcome, arguments, fleet, text};

pub async fn feed(mut client: Client, command: arguments::Feed, json: bool) -> Outcome {
    let named = |name: &FeedName| FeedRequest { feed: name.to_string(), node: String::new() };
    match command {
        arguments::Feed::Add { name, uri, poll, max_random_wait, format } => {
            let format =
                if let arguments::FeedFormat::Data = format { FeedFormat::Data } else { FeedFormat::DiskProfiles };
            let poll_ms = poll.map(|poll| poll.as_millis() as u64);
            let max_random_wait_ms = max_random_wait.as_millis() as u64;
            let feed = Feed {
                name: name.to_string(),
                uri,
                poll_ms,
                max_random_wait_ms,
                format: format.into(),
                ..Feed::default()
            };
            let added = client.api.add_feed(feed).await?.into_inner();
            show(&added, json)?;
            // One that is polled may well be added before its server is there.
            if poll.is_some() { Ok(()) } else { was_good(&added) }
        }
        arguments::Feed::Share { name, labels, none, all: _ } => {
            let share = if none { None } else { Some(FeedShare { labels: fleet::labels(labels)? }) };
            client.api.share_feed(ShareFeedRequest { feed: name.to_string(), share }).await?;
            show(&Feed { document: String::new(), ..client.api.show_feed(named(&name)).await?.into_inner() }, json)
        }
        arguments::Feed::List => {
            let feeds = client.api.list_feeds(Nothing {}).await?.into_inner().feeds;
            if json {
                return text::print_json(&feeds.iter().map(feed_json).collect());
            }
            let row = |feed: &Feed| {
                format!("{}\t{}\t{}\t{}\t{}", feed.name, format_word(feed), poll(feed), feed.uri, state(feed))
            };
            text::print(text::table(["NAME\tFORMAT\tPOLL\tURI\tSTATE".into()].into_iter().chain(feeds.iter().map(row))))
        }
        arguments::Feed::Show { name, node } => {
            let request = FeedRequest { node: node.map(|node| node.to_string()).unwrap_or_default(), ..named(&name) };
            show(&client.api.show_feed(request).await?.into_inner(), json)
        }
        arguments::Feed::Refresh { name } => {
            let feed = client.api.refresh_feed(named(&name)).await?.into_inner();
            show(&feed, json).and(was_good(&feed))
        }
        arguments::Feed::Remove { name } => {
            let readers = client.api.show_feed(named(&name)).await?.into_inner().stacks;
            client.api.remove_feed(named(&name)).await?;
            for stack in readers {
                text::say(format!(
                    "{stack} reads it, and keeps its last document; its next deploy needs a feed of that name"
                ));
            }
            if json {
                text::print_json(&json!({"removed": name}))
            } else {
                text::print(format!("Removed the feed {name}."))
            }
        }
    }
}

fn was_good(feed: &Feed) -> Outcome {
    if feed.error.is_empty() { Ok(()) } else { Err(Failure::Exit(1)) }
}

fn format_word(feed: &Feed) -> &'static str {
    if feed.format() == FeedFormat::Data { "data" } else { "disk-profiles" }
}

fn shared_with(share: &FeedShare) -> String {
    if share.labels.is_empty() { "every confined operator".into() } else { show_labels(&share.labels) }
}

fn span(milliseconds: u64) -> String {
    humantime::format_duration(Duration::from_millis(milliseconds)).to_string()
}

fn poll(feed: &Feed) -> String {
    feed.poll_ms.map_or("once".into(), span)
}

fn state(feed: &Feed) -> String {
    match (text::harmless(&feed.error).replace(['\n', '\t'], " "), feed.changed_at) {
        (error, _) if error.is_empty() => "good".into(),
        (error, Some(_)) => format!("keeps its last good document: {error}"),
        (error, None) => format!("has no good document yet: {error}"),
    }
}

fn show(feed: &Feed, json: bool) -> Outcome {
    let document = serde_json::from_str::<Json>(&feed.document).ok();
    if json {
        let mut described = feed_json(feed);
        document.into_iter().for_each(|document| described["document"] = document);
        return text::print_json(&described);
    }
    let rows = [
        ("name", feed.name.clone()),
        ("uri", feed.uri.clone()),
        ("format", format_word(feed).into()),
        ("poll", poll(feed)),
        ("max random wait", span(feed.max_random_wait_ms)),
        ("fetched", feed.fetched_at.map(shown::time).unwrap_or_default()),
        ("changed", feed.changed_at.map(shown::time).unwrap_or_default()),
        ("read by", feed.stacks.join(", ")),
        ("shared with", feed.share.as_ref().map(shared_with).unwrap_or_default()),
        ("inactive", text::harmless(&feed.inactive.join(", "))),
        ("state", state(feed)),
    ];
    text::print(text::table(
        rows.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| format!("{key}\t{value}")),
    ))?;
    document.as_ref().map_or(Ok(()), text::print_json)
}

fn feed_json(feed: &Feed) -> Json {
    json!({
        "name": feed.name,
        "uri": feed.uri,
        "format": format_word(feed),
        "poll": feed.poll_ms.map(span),
        "max_random_wait": span(feed.max_random_wait_ms),
        "error": Some(&feed.error).filter(|error| !error.is_empty()),
        "fetched_at": feed.fetched_at.map(shown::time),
        "changed_at": feed.changed_at.map(shown::time),
        "inactive": feed.inactive,
        "stacks": feed.stacks,
        "share": feed.share.as_ref().map(|share| &share.labels),
    })
}
