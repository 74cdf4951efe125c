//! `authority rotate`, `status` and `retire`.

use std::time::{Duration, Instant};

use serde_json::json;
use stoker_proto::authority_status::Holder;
use stoker_proto::authority_status::holder::Kind;
use stoker_proto::{AuthorityStatus, Nothing, RetireAuthorityRequest};

use super::client::Client;
use super::{Outcome, arguments, text};

/// How long `rotate` waits for those that move by themselves. A large fleet spreads its dialling over 20 s.
const MOVING_LIMIT: Duration = Duration::from_secs(60);
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

/// How many hexadecimal digits of a fingerprint are shown.
const SHORT: usize = 12;

pub async fn authority(mut client: Client, command: arguments::Authority, json: bool) -> Outcome {
    let status = match command {
        arguments::Authority::Status => status(&client).await?,
        arguments::Authority::Rotate => {
            client.api.rotate_authority(Nothing {}).await?;
            text::say("There is a new authority. Make a new backup, since an earlier one lacks it.".into());
            await_moves(&client).await?
        }
        arguments::Authority::Retire { force } => {
            client.api.retire_authority(RetireAuthorityRequest { force }).await?;
            text::say("The old authority is retired. Make a new backup.".into());
            status(&client.connect_again().await?).await?
        }
    };
    if json { text::print_json(&as_json(&status)) } else { text::print(describe(&status)) }
}

async fn status(client: &Client) -> Outcome<AuthorityStatus> {
    Ok(client.insist(|mut api| async move { api.show_authority(Nothing {}).await }).await?.into_inner())
}

/// It moves the caller's own file last, when every controller takes the new certificate.
async fn await_moves(client: &Client) -> Outcome<AuthorityStatus> {
    let began = Instant::now();
    while status(client).await?.on_outgoing.iter().any(|holder| holder.is_moving) && began.elapsed() < MOVING_LIMIT {
        tokio::time::sleep(BETWEEN_LOOKS).await;
    }
    status(&client.connect_again().await?).await
}

fn kind_word(holder: &Holder) -> &'static str {
    match holder.kind() {
        Kind::Controller => "controller",
        Kind::Node => "node",
        Kind::Operator => "operator",
        Kind::Token => "token",
        Kind::Unspecified => "unknown",
    }
}

fn as_json(status: &AuthorityStatus) -> serde_json::Value {
    let holder = |holder: &Holder| json!({"kind": kind_word(holder), "name": holder.name, "advice": holder.advice});
    json!({"authority": status.current, "old_authority": status.outgoing, "on_old_authority": Vec::from_iter(status.on_outgoing.iter().map(holder))})
}

fn describe(status: &AuthorityStatus) -> String {
    let short = |fingerprint: &str| String::from_iter(fingerprint.chars().take(SHORT));
    let current = short(&status.current);
    let Some(old) = status.outgoing.as_deref().map(short) else {
        return format!("The authority is {current}, and there is no other.");
    };
    if status.on_outgoing.is_empty() {
        return format!("All have moved from the authority {old} to {current}. Run `controller authority retire`.");
    }
    let rows =
        status.on_outgoing.iter().map(|holder| format!("{}\t{}\t{}", kind_word(holder), holder.name, holder.advice));
    let table = text::table(["KIND\tNAME\tWHAT IT TAKES".into()].into_iter().chain(rows));
    format!("The new authority is {current}. These are still on {old}:\n{table}")
}
