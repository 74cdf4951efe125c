//! The connection to the operator's API.

use std::path::Path;
use std::time::{Duration, Instant};

use stoker_client::config::ClientConfig;
use stoker_client::dial::{self, AuthorityChange, Dialled, Failover};
use stoker_model::names::RunId;
use stoker_pki::Caller;
use stoker_proto::operator_client::OperatorClient;
use stoker_proto::run_selector::Selector;
use stoker_proto::{RenewRequest, Renewal, RunSelector};
use tonic::{Code, Status};

use super::operator_file::OperatorFile;
use super::{Outcome, text};

const REDIAL: Duration = Duration::from_millis(250);

/// How long a request is sent again before giving up.
const RESEND_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Client {
    pub api: OperatorClient<Failover>,
    file: OperatorFile,
}

impl Client {
    /// It renews the operator file if that is due.
    pub async fn connect(named: Option<&Path>) -> Outcome<Self> {
        Self::connect_with(OperatorFile::find(named)?).await
    }

    async fn connect_with(file: OperatorFile) -> Outcome<Self> {
        let config = file.read()?;
        let Dialled { channel, authority_change } = dial::failover(&config).await?;
        let must_follow = match authority_change {
            AuthorityChange::None => false,
            // A read-only file that has a retired authority too goes on working.
            AuthorityChange::OldOneRetired => file.can_be_replaced(),
            AuthorityChange::NewOne => true,
        };
        let client = Self::new(channel, file);
        let problem = match Caller::of_pem(&config.certificate) {
            _ if must_follow => "the controller's authority has changed, and the operator file cannot follow".into(),
            Some(own) if own.is_past_half_life() => {
                format!("the certificate expires on {}, and cannot be renewed", own.expires.date())
            }
            _ => return Ok(client),
        };
        let renewed = client.renew(config).await?;
        if let Err(error) = client.file.replace(&renewed) {
            text::warn(format!("{problem}: {error:#}"));
            return Ok(client);
        }
        // The controller counts the operator as moved once it has seen the new certificate.
        let moved = if must_follow { dial::failover(&renewed).await.ok() } else { None };
        Ok(moved.map_or(client.clone(), |dialled| Self::new(dialled.channel, client.file)))
    }

    pub async fn connect_again(&self) -> Outcome<Self> {
        Self::connect_with(self.file.clone()).await
    }

    fn new(channel: Failover, file: OperatorFile) -> Self {
        // What the controller says is as long as the fleet is large.
        Self { api: OperatorClient::new(channel).max_decoding_message_size(usize::MAX), file }
    }

    async fn renew(&self, config: ClientConfig) -> Outcome<ClientConfig> {
        let renew = |mut api: OperatorClient<_>| async move { api.renew(RenewRequest { takes_authority: true }).await };
        let Renewal { certificate, authority } = self.insist(renew).await?.into_inner();
        // A controller of 0.1.0 names none.
        let authority = if authority.is_empty() { config.authority } else { authority };
        Ok(ClientConfig { certificate, authority, ..config })
    }

    /// Sends a request until it is answered. It must be safe to repeat, as one that starts a run is by the run's id.
    pub async fn insist<T, F: Future<Output = Result<T, Status>>>(
        &self,
        send: impl Fn(OperatorClient<Failover>) -> F,
    ) -> Result<T, Status> {
        let mut outage = Outage::default();
        loop {
            match send(self.api.clone()).await {
                Err(status) if !outage.is_long() => outage.wait_out(status, text::say).await?,
                answer => return answer,
            }
        }
    }
}

/// A time without the controller, which a command that follows a run sits out.
#[derive(Default)]
pub struct Outage {
    since: Option<Instant>,
}

impl Outage {
    /// Pauses if the connection was lost. Any other error is given back.
    pub async fn wait_out(&mut self, status: Status, say: impl FnOnce(String)) -> Result<(), Status> {
        let lost = status.code() == Code::Unavailable || std::error::Error::source(&status).is_some();
        if !lost {
            return Err(status);
        }
        if self.since.is_none() {
            self.since = Some(Instant::now());
            say(format!("waiting for the controller: {}", cause(&status)));
        }
        tokio::time::sleep(REDIAL).await;
        Ok(())
    }

    pub fn over(&mut self) {
        self.since = None;
    }

    pub fn is_long(&self) -> bool {
        self.since.is_some_and(|since| since.elapsed() > RESEND_LIMIT)
    }
}

pub fn cause(status: &Status) -> String {
    stoker_io::dial::transport_failure(status).unwrap_or_else(|| status.message().into())
}

pub fn new_run_id() -> Outcome<String> {
    Ok(RunId::from(stoker_model::random().map_err(anyhow::Error::from)?).to_string())
}

pub fn of_run(id: &str) -> RunSelector {
    RunSelector { selector: Some(Selector::Run(id.into())) }
}

pub fn of_stack(name: &str) -> RunSelector {
    RunSelector { selector: Some(Selector::Stack(name.into())) }
}
