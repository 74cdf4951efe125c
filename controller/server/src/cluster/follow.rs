//! Finds the leader, and keeps a link to it.
//!
//! It asks the controllers and not the database, so one that has lost the database still serves.

use std::time::Duration;

use axum::http::{self, StatusCode};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http_body_util::BodyExt;
use rcgen::KeyPair;
use stoker_client::config::ClientConfig;
use stoker_client::dial;
use stoker_pki::Party;
use tokio::sync::watch;
use tonic::body::Body;
use tower::ServiceExt;

use super::leadership::{Leadership, Link};
use super::relay::{PRESENCE, TERM};
use super::roster::Roster;
use crate::authorities::{Authorities, Loaded};

const BETWEEN_TRIES: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Follower {
    pub leadership: Leadership,
    pub authorities: Authorities,
    pub roster: watch::Receiver<Roster>,
}

impl Follower {
    pub async fn follow(self) {
        let mut roster = self.roster.clone();
        loop {
            if let Some(own) = self.leadership.term() {
                self.leadership.ended(own.number).await;
            }
            let authorities = self.authorities.changes();
            let known = roster.borrow_and_update().clone();
            let mut tries: FuturesUnordered<_> =
                known.others().into_iter().map(|address| self.await_leader(address)).collect();
            let (link, presence, address) = tokio::select! {
                Some(found) = tries.next() => found,
                _ = roster.changed() => continue,
                _ = self.leadership.await_term() => continue,
            };
            drop(tries);
            let term = link.term;
            tracing::info!(term, "relaying to the controller at {address}");
            self.leadership.set_link(Some(link));
            tokio::select! {
                _ = presence.collect() => {}
                _ = async { roster.wait_for(|roster| roster.term > term).await.map(drop) } => {}
                () = self.renew_link(authorities, address, term) => {}
            }
            self.leadership.set_link(None);
        }
    }

    /// Makes a link with a new certificate whenever the authorities change. What is on the earlier link stays there, so
    /// no node is cut off. It ends when that fails.
    async fn renew_link(&self, mut authorities: watch::Receiver<Loaded>, address: String, term: i64) {
        while authorities.changed().await.is_ok() {
            match self.ask(&address).await {
                Ok((link, _)) if link.term == term => self.leadership.set_link(Some(link)),
                _ => return,
            }
        }
    }

    /// With a body that ends when that controller's term does.
    async fn await_leader(&self, address: String) -> (Link, Body, String) {
        loop {
            match self.ask(&address).await {
                Ok((link, presence)) if link.term >= self.roster.borrow().term => return (link, presence, address),
                Ok(_) => {}
                Err(error) => tracing::debug!("{address} is not the leader: {error:#}"),
            }
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
    }

    async fn ask(&self, address: &str) -> anyhow::Result<(Link, Body)> {
        let key = KeyPair::generate()?;
        let certificate = self.authorities.trust().current.certify(Party::Controller, "relay", "", &key)?;
        let config = ClientConfig {
            addresses: vec![address.into()],
            certificate,
            authority: self.authorities.trust().pem(),
            key: key.serialize_pem(),
        };
        let streams = dial::channel(&config).await?;
        let answer = streams.clone().oneshot(http::Request::get(PRESENCE).body(Body::empty())?).await?;
        anyhow::ensure!(answer.status() == StatusCode::OK, "it says {}", answer.status());
        let term = answer.headers().get(TERM).map(|term| term.to_str()).transpose()?.unwrap_or_default().parse()?;
        Ok((Link { term, streams, calls: dial::channel(&config).await? }, answer.into_body()))
    }
}
