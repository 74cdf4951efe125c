//! `authority rotate`, `status` and `retire`. [`stoker_pki::Trust`] says what holds in between.

use std::sync::Arc;

use stoker_engine::Command;
use stoker_engine::authorities::AuthorityKeys;
use stoker_model::job::AUTHORITIES;
use stoker_model::names::some_of;
use stoker_model::wall_clock;
use stoker_pki::Authority;
use stoker_proto::AuthorityStatus;
use stoker_proto::authority_status::Holder;
use stoker_proto::authority_status::holder::Kind;
use stoker_scheduler::Scheduler;
use stoker_scheduler::records::TokenRecord;
use tokio::sync::{Mutex, watch};
use tonic::Status;

use super::access::{Audit, Call};
use super::admin_file::AdminFile;
use super::authorities::Authorities;
use super::cluster::Roster;
use super::engine::Engine;
use super::status::internal;

#[derive(Clone)]
pub struct Rotation {
    pub engine: Engine,
    pub audit: Audit,
    pub authorities: Authorities,
    pub roster: watch::Receiver<Roster>,
    pub admin_file: AdminFile,
    /// Held from reading the keys until their successors are in use.
    pub rotating: Arc<Mutex<()>>,
}

fn holder(kind: Kind, name: &str, advice: &str) -> Holder {
    Holder { kind: kind.into(), name: name.into(), advice: advice.into(), is_moving: false }
}

fn moving(kind: Kind, name: &str) -> Holder {
    Holder { is_moving: true, ..holder(kind, name, "it is moving") }
}

fn usable_tokens(scheduler: &Scheduler) -> impl Iterator<Item = &str> {
    let is_usable = |token: &&TokenRecord| !token.revoked && token.why_spent(wall_clock()).is_none();
    scheduler.fleet().tokens().filter(is_usable).map(TokenRecord::id)
}

fn nodes_not_on(authority: &str, scheduler: &Scheduler) -> Vec<Holder> {
    let fleet = scheduler.fleet();
    let names = fleet.nodes().filter(|node| node.record.authority != authority).map(|node| &*node.record.name);
    let describe = |name| match (fleet.has_ability(name, AUTHORITIES), fleet.is_online(name)) {
        (false, _) => holder(Kind::Node, name, "upgrade its agent"),
        (true, false) => holder(Kind::Node, name, "it is offline, and moves when it connects"),
        (true, true) => moving(Kind::Node, name),
    };
    names.map(describe).collect()
}

impl Rotation {
    pub async fn status(&self) -> Result<AuthorityStatus, Status> {
        let trust = self.authorities.trust();
        let fingerprint = |authority: &Authority| hex::encode(authority.pin());
        Ok(AuthorityStatus {
            current: fingerprint(&trust.current),
            outgoing: trust.outgoing.as_ref().map(fingerprint),
            on_outgoing: if trust.outgoing.is_some() {
                self.not_on(trust.current.name.clone()).await?
            } else {
                Vec::new()
            },
        })
    }

    async fn not_on(&self, authority: String) -> Result<Vec<Holder>, Status> {
        let mut holders = Vec::new();
        for controller in self.roster.borrow().others_unaware_of(&authority) {
            holders.push(moving(Kind::Controller, &controller.addresses.join(",")));
        }
        for operator in self.engine.operators().iter().filter(|operator| operator.authority != authority) {
            holders.push(holder(Kind::Operator, &operator.name, "run any command with each copy of its file"));
        }
        let earlier_tokens = self.authorities.keys().earlier_tokens;
        let in_fleet = move |scheduler: &Scheduler| {
            let tokens = usable_tokens(scheduler).filter(|id| earlier_tokens.iter().any(|earlier| earlier == id));
            let tokens = tokens.map(|id| holder(Kind::Token, id, "make a new token, and revoke this one"));
            Vec::from_iter(tokens.chain(nodes_not_on(&authority, scheduler)))
        };
        holders.extend(self.engine.look(in_fleet).await?);
        Ok(holders)
    }

    pub async fn rotate(self, call: Call) -> Result<(), Status> {
        let _turn = self.rotating.lock().await;
        let before = self.authorities.keys();
        if before.outgoing.is_some() {
            return Err(Status::failed_precondition(
                "a rotation is under way; `controller authority status` shows it, and `controller authority retire` ends it",
            ));
        }
        let keys = AuthorityKeys {
            generation: before.generation + 1,
            current: Authority::generate().map_err(internal)?,
            outgoing: Some(before.current),
            earlier_tokens: self.engine.look(|scheduler| usable_tokens(scheduler).map(Into::into).collect()).await?,
        };
        self.replace(&call, "", keys).await
    }

    pub async fn retire(self, call: Call, force: bool) -> Result<(), Status> {
        let _turn = self.rotating.lock().await;
        let before = self.authorities.keys();
        if before.outgoing.is_none() {
            return Err(Status::failed_precondition(
                "there is no old authority; `controller authority rotate` makes a new one first",
            ));
        }
        let holders = self.status().await?.on_outgoing;
        let names = some_of(holders.iter().map(|holder| holder.name.as_str()));
        if !holders.is_empty() && !force {
            return Err(Status::failed_precondition(format!(
                "that would lock out {names}; `controller authority status` says what each needs, and --force goes ahead"
            )));
        }
        let keys =
            AuthorityKeys { generation: before.generation + 1, outgoing: None, earlier_tokens: Vec::new(), ..before };
        self.replace(&call, &if holders.is_empty() { String::new() } else { format!("without {names}") }, keys).await
    }

    async fn replace(&self, call: &Call, detail: &str, keys: AuthorityKeys) -> Result<(), Status> {
        self.audit.change(call, detail, Command::ReplaceAuthorities(keys.clone())).await?;
        self.authorities.adopt(Some(keys)).map_err(internal)?;
        self.admin_file.refresh().await;
        Ok(())
    }
}
