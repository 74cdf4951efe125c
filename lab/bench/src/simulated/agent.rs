//! Agents that enrol, dial with their own certificates and speak the protocol, but only note a step and do not apply it.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use rcgen::{CertificateParams, KeyPair};
use stoker_agent::redial;
use stoker_model::timeouts::PING;
use stoker_proto::agent_client::AgentClient;
use stoker_proto::enrolment_client::EnrolmentClient;
use stoker_proto::*;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use super::{Counts, Invitation};

pub struct Agent {
    counts: Arc<Counts>,
    /// In the order that the controller has given.
    endpoints: Vec<Endpoint>,
    facts: Facts,
    /// By stack and step.
    applied: HashMap<(String, String), Option<job::Work>>,
    /// The attempts that it has carried out, each with whether that has been acknowledged.
    done: Vec<(Attempt, bool)>,
    spread: Duration,
}

impl Agent {
    pub async fn enrol(invitation: Arc<Invitation>, number: u32, counts: Arc<Counts>) -> anyhow::Result<Self> {
        // The controller's limits are for each address.
        let name = format!("simulated-{number}");
        let address = Ipv4Addr::from(u32::from(Ipv4Addr::new(127, 1, 0, 1)) + number);
        let facts = Facts {
            address: address.to_string(),
            addresses: vec![address.to_string()],
            hostname: name.clone(),
            os: "debian".into(),
            os_version: "12".into(),
            architecture: "x86_64".into(),
            boot_id: format!("{:036x}", fastrand::u128(..)),
            abilities: stoker_model::job::ABILITIES.map(Into::into).into(),
            ..Facts::default()
        };
        let tls = ClientTlsConfig::new()
            .domain_name(SERVER_NAME)
            .ca_certificate(Certificate::from_pem(&invitation.authority));
        let endpoint = |at: &String, tls: &ClientTlsConfig| {
            let endpoint = Endpoint::from_shared(format!("https://{at}"))?
                .local_address(Some(address.into()))
                .tls_config(tls.clone())?;
            anyhow::Ok(endpoint.http2_keep_alive_interval(PING).keep_alive_timeout(PING).keep_alive_while_idle(true))
        };
        let key = KeyPair::generate()?;
        let signing_request = CertificateParams::default().serialize_request(&key)?.der().to_vec();
        let request =
            EnrolRequest { secret: invitation.token.secret.clone(), name, signing_request, facts: Some(facts.clone()) };
        let enrolled = EnrolmentClient::new(endpoint(&invitation.token.addresses[0], &tls)?.connect().await?)
            .enrol(request)
            .await?
            .into_inner();
        let tls = tls.identity(Identity::from_pem(enrolled.certificate, key.serialize_pem()));
        let endpoints = enrolled.addresses.iter().map(|at| endpoint(at, &tls)).collect::<anyhow::Result<_>>()?;
        Ok(Self { counts, endpoints, facts, applied: HashMap::new(), done: Vec::new(), spread: Duration::ZERO })
    }

    pub async fn run(mut self) {
        let mut failures = 0;
        loop {
            let mut welcomed = false;
            let _ = self.session(&mut welcomed).await;
            self.counts.connected.fetch_sub(welcomed.into(), Ordering::Relaxed);
            failures = if welcomed { 0 } else { failures + 1 };
            tokio::time::sleep(redial::pause(failures, self.spread, fastrand::f64())).await;
        }
    }

    async fn session(&mut self, welcomed: &mut bool) -> anyhow::Result<()> {
        let (out, outgoing) = mpsc::unbounded_channel();
        let held = self.done.iter().filter(|(_, acknowledged)| !acknowledged).map(|(attempt, _)| attempt.clone());
        out.send(from_agent::Message::Hello(Hello {
            facts: Some(self.facts.clone()),
            held: held.collect(),
            ..Hello::default()
        }))?;
        let outgoing = UnboundedReceiverStream::new(outgoing).map(|message| FromAgent { message: Some(message) });
        let mut channel = None;
        for endpoint in &self.endpoints {
            channel = if channel.is_some() { break } else { endpoint.connect().await.ok() };
        }
        let mut incoming =
            AgentClient::new(channel.context("no controller answers")?).attach(outgoing).await?.into_inner();
        loop {
            let message =
                incoming.message().await?.and_then(|message| message.message).context("the stream has ended")?;
            if matches!(message, to_agent::Message::Welcome(_)) && !std::mem::replace(welcomed, true) {
                self.counts.connected.fetch_add(1, Ordering::Relaxed);
            }
            for answer in self.answer(message) {
                out.send(answer)?;
            }
        }
    }

    /// As a real agent would answer for a step without a `run` check, whose services are up.
    fn inspect(&self, job: stoker_proto::Job) -> Finding {
        self.counts.inspected.fetch_add(1, Ordering::Relaxed);
        let has_services = matches!(&job.work, Some(job::Work::Apply(step)) if !step.services.is_empty());
        let known = self.applied.get(&(job.stack, job.step));
        let unchanged = known == Some(&job.work);
        Finding {
            unchanged,
            established: known.is_some(),
            disrupts: has_services && known.is_some() && !unchanged,
            health: unchanged.then(|| Health { established: true, ..Health::default() }),
            ..Finding::default()
        }
    }

    fn answer(&mut self, message: to_agent::Message) -> Vec<from_agent::Message> {
        use from_agent::Message as Says;
        let finished = |attempt| {
            Says::Finished(Finished {
                attempt,
                report: Some(Report { outcome: Outcome::Changed.into(), exit_status: Some(0), ..Report::default() }),
            })
        };
        match message {
            to_agent::Message::Welcome(welcome) => {
                self.spread = Duration::from_millis(welcome.spread_ms);
                let reports = [Says::Drift(Drift::default()), Says::Troubles(Drift::default())];
                welcome.resume.into_iter().map(|resume| finished(resume.attempt)).chain(reports).collect()
            }
            to_agent::Message::Inspect(Assignment { attempt, job: Some(job) })
            | to_agent::Message::Preview(Assignment { attempt, job: Some(job) }) => {
                vec![Says::Finding(Finding { attempt, ..self.inspect(job) })]
            }
            to_agent::Message::InspectAhead(stoker_proto::InspectAhead { run, number, jobs, .. }) => {
                let mut findings: Vec<_> = jobs.into_iter().map(|job| self.inspect(job)).collect();
                let unchanged = findings.iter().take_while(|finding| finding.unchanged).count();
                findings.truncate(unchanged + 1);
                vec![Says::FindingsAhead(stoker_proto::FindingsAhead { run, number, findings })]
            }
            to_agent::Message::Start(Assignment { attempt: Some(attempt), job: Some(job) }) => {
                if self.done.iter().all(|(known, _)| *known != attempt) {
                    if !job.stack.is_empty() {
                        let before = self.applied.insert((job.stack, job.step), job.work.clone());
                        self.counts.repeated.fetch_add((before == Some(job.work)).into(), Ordering::Relaxed);
                    }
                    self.counts.applied.fetch_add(1, Ordering::Relaxed);
                    self.done.push((attempt.clone(), false));
                }
                vec![finished(Some(attempt))]
            }
            to_agent::Message::Acknowledge(attempt) => {
                self.done
                    .iter_mut()
                    .filter(|(known, _)| *known == attempt)
                    .for_each(|(_, acknowledged)| *acknowledged = true);
                Vec::new()
            }
            to_agent::Message::Probe(probe) => {
                self.counts.probed.fetch_add(1, Ordering::Relaxed);
                vec![Says::Health(Health { round: probe.round, established: true, ..Health::default() })]
            }
            _ => Vec::new(),
        }
    }
}
