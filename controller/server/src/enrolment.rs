//! The enrolment service.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;

use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use rcgen::PublicKeyData;
use stoker_model::names::NodeName;
use stoker_model::{digest, wall_clock};
use stoker_pki::Party;
use stoker_proto::enrolment_server::Enrolment;
use stoker_proto::{EnrolRequest, EnrolResponse};
use stoker_scheduler::{Applicant, Command};
use tokio::sync::watch;
use tonic::{Request, Response, Status};

use super::authorities::Authorities;
use super::cluster::Roster;
use super::engine::Engine;
use super::status::{internal, invalid};
use super::{listener, tls};

/// How many calls one address may make in a second, and at once.
const RATE: NonZeroU32 = NonZeroU32::new(100).unwrap();
const BURST: NonZeroU32 = NonZeroU32::new(1000).unwrap();

pub fn limiter() -> DefaultKeyedRateLimiter<IpAddr> {
    RateLimiter::keyed(Quota::per_second(RATE).allow_burst(BURST))
}

#[derive(Clone)]
pub struct EnrolmentService {
    pub engine: Engine,
    pub authorities: Authorities,
    pub roster: watch::Receiver<Roster>,
    pub enrolments: Arc<DefaultKeyedRateLimiter<IpAddr>>,
}

#[tonic::async_trait]
impl Enrolment for EnrolmentService {
    async fn enrol(&self, request: Request<EnrolRequest>) -> Result<Response<EnrolResponse>, Status> {
        if self.enrolments.check_key(&listener::origin(tls::peer(&request)?.address)).is_err() {
            return Err(Status::resource_exhausted(format!(
                "one address may enrol {RATE} times a second; try again shortly"
            )));
        }
        let request = request.into_inner();
        let name: NodeName = request.name.parse().map_err(|bad| invalid(format!("{bad}; pick one with --name")))?;
        let key = tls::requested_key(&request.signing_request)?;
        let applicant = Applicant {
            name: name.clone(),
            token: digest::of(&request.secret),
            key: digest::of(key.der_bytes()),
            facts: request.facts.unwrap_or_default().into(),
        };
        self.engine.command(Command::Enrol(Box::new(applicant))).await?;
        let trust = self.authorities.trust();
        let certificate = trust.current.certify(Party::Node, &name, "", &key).map_err(internal)?;
        Ok(Response::new(EnrolResponse {
            certificate,
            authority: trust.pem(),
            now: wall_clock(),
            addresses: self.roster.borrow().addresses_for(&name),
        }))
    }
}
