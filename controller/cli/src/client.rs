//! The connection to the operator's API.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::unistd::{AccessFlags, access};
use stoker_client::config::ClientConfig;
use stoker_client::dial::{self, Dialled, Failover};
use stoker_model::names::RunId;
use stoker_pki::Caller;
use stoker_proto::operator_client::OperatorClient;
use stoker_proto::run_selector::Selector;
use stoker_proto::{RenewRequest, Renewal, RunSelector};
use tonic::{Code, Status};

use super::{Failure, Outcome, local, text};

const REDIAL: Duration = Duration::from_millis(250);

/// How long a request is sent again before giving up.
const RESEND_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Client {
    pub api: OperatorClient<Failover>,
    /// Of the operator file.
    path: PathBuf,
}

impl Client {
    /// It renews the operator file if that is due.
    pub async fn connect(named: Option<&Path>) -> Outcome<Self> {
        let path = find_config(named)?;
        let config = ClientConfig::read(&path).map_err(|error| Failure::BadInput(format!("{error:#}")))?;
        let Dialled { channel, has_other_authorities, has_new_authority } = dial::failover(&config).await?;
        let client = Self::new(channel, path);
        // A read-only file that has a retired authority too goes on working.
        let has_other_authorities = has_new_authority || (has_other_authorities && can_replace(&client.path));
        let problem = match Caller::of_pem(&config.certificate) {
            _ if has_other_authorities => {
                "the controller's authority has changed, and the operator file cannot follow".into()
            }
            Some(own) if own.is_past_half_life() => {
                format!("the certificate expires on {}, and cannot be renewed", own.expires.date())
            }
            _ => return Ok(client),
        };
        let renewed = client.renew(config).await?;
        if let Err(error) = renewed.write(&client.path) {
            text::warn(format!("{problem}: {error:#}"));
            return Ok(client);
        }
        // The controller counts the operator as moved once it has seen the new certificate.
        let moved = if has_other_authorities { dial::failover(&renewed).await.ok() } else { None };
        Ok(moved.map_or(client.clone(), |dialled| Self::new(dialled.channel, client.path)))
    }

    pub async fn connect_again(&self) -> Outcome<Self> {
        Self::connect(Some(&self.path)).await
    }

    fn new(channel: Failover, path: PathBuf) -> Self {
        // What the controller says is as long as the fleet is large.
        Self { api: OperatorClient::new(channel).max_decoding_message_size(usize::MAX), path }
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

fn can_replace(file: &Path) -> bool {
    file.canonicalize().is_ok_and(|file| access(stoker_io::durable::parent(&file), AccessFlags::W_OK).is_ok())
}

fn find_config(named: Option<&Path>) -> Outcome<PathBuf> {
    let defaults = ClientConfig::default_paths();
    let Some(path) = named.or_else(|| defaults.iter().map(AsRef::as_ref).find(|path: &&Path| path.exists())) else {
        let looked: Vec<_> = defaults.iter().map(|path| path.display().to_string()).collect();
        let advice = match local::has_state() {
            true => "for the stacks that `apply` has put on this machine, pass --local",
            false => "get one from `controller operator add`, and save it as the first or name it with --config",
        };
        return Err(Failure::BadInput(format!(
            "found no operator file that this user can read at {}; {advice}",
            looked.join(" or ")
        )));
    };
    Ok(path.into())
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
