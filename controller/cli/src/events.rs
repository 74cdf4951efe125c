//! `events` and `webhook`.

use serde_json::{Value as Json, json};
use stoker_client::shown::{self, event_json};
use stoker_proto::{EventsRequest, Nothing, Webhook};

use super::client::{Client, Outage};
use super::{Outcome, arguments, text};

/// After an outage it goes on where it was.
pub async fn events(client: Client, follow: bool, audit: bool, json: bool) -> Outcome {
    let mut after = 0;
    let mut outage = Outage::default();
    loop {
        let stream = async {
            let mut events = client.api.clone().events(EventsRequest { after, follow, audit }).await?.into_inner();
            outage.over();
            while let Some(event) = events.message().await? {
                after = event.sequence;
                let line = match json {
                    true => text::escaped(&event_json(&event).to_string()),
                    false => format!(
                        "{}  {:17}  {}",
                        shown::time(event.at),
                        event.kind,
                        text::harmless(&event.message).replace('\n', " ")
                    ),
                };
                if let Err(failure) = text::print(line) {
                    return Ok(Err(failure));
                }
            }
            Ok(Ok(()))
        };
        match stream.await {
            Ok(printed) => return printed,
            Err(status) if follow => outage.wait_out(status, text::say).await?,
            Err(status) => return Err(status.into()),
        }
    }
}

fn webhook_json(webhook: &Webhook) -> Json {
    json!({"name": webhook.name, "url": webhook.url, "events": webhook.kinds, "behind": webhook.behind, "error": webhook.error})
}

pub async fn webhook(mut client: Client, command: arguments::Webhook, json: bool) -> Outcome {
    match command {
        arguments::Webhook::Add { name, url, kinds } => {
            let added = client
                .api
                .add_webhook(Webhook { name: name.to_string(), url, kinds, ..Webhook::default() })
                .await?
                .into_inner();
            let mut described = webhook_json(&added);
            described["secret"] = added.secret.as_str().into();
            text::say("Deliveries are signed with this secret, which is not shown again.".into());
            if json { text::print_json(&described) } else { text::print(added.secret) }
        }
        arguments::Webhook::List => {
            let webhooks = client.api.list_webhooks(Nothing {}).await?.into_inner().webhooks;
            if json {
                return text::print_json(&webhooks.iter().map(webhook_json).collect());
            }
            let row = |Webhook { name, url, kinds, behind, error, .. }: &Webhook| {
                let state =
                    if error.is_empty() { "ok".into() } else { format!("{behind} behind: {}", text::harmless(error)) };
                format!("{name}\t{url}\t{}\t{state}", if kinds.is_empty() { "all".into() } else { kinds.join(",") })
            };
            text::print(text::table(["NAME\tURL\tEVENTS\tSTATE".into()].into_iter().chain(webhooks.iter().map(row))))
        }
        arguments::Webhook::Remove { name } => {
            client.api.remove_webhook(Webhook { name: name.to_string(), ..Webhook::default() }).await?;
            if json {
                text::print_json(&json!({"removed": name}))
            } else {
                text::print(format!("Removed the webhook {name}."))
            }
        }
    }
}
