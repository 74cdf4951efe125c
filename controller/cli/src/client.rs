//! The connection to the operator's API.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use stoker_client::config::ClientConfig;
use stoker_client::dial::{self, Failover};
use stoker_model::names::RunId;
use stoker_pki::Caller;
use stoker_proto::operator_client::OperatorClient;
use stoker_proto::run_selector::Selector;
use stoker_proto::{Nothing, RunSelector};
use tonic::{Code, Status};

use super::{Failure, Outcome, local, text};

const REDIAL: Duration = Duration::from_millis(250);

/// How long a request is sent again before giving up.
const RESEND_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Client {
    pub api: OperatorClient<Failover>,
}

impl Client {
    pub async fn connect(named: Option<&Path>) -> Outcome<Self> {
        let path = find_config(named)?;
        let config = ClientConfig::read(&path).map_err(|error| Failure::BadInput(format!("{error:#}")))?;
        // What the controller says is as long as the fleet is large.
        let client =
            Self { api: OperatorClient::new(dial::failover(&config).await?).max_decoding_message_size(usize::MAX) };
        if let Some(own) = Caller::of_pem(&config.certificate).filter(Caller::is_past_half_life) {
            let certificate =
                client.insist(|mut api| async move { api.renew(Nothing {}).await }).await?.into_inner().certificate;
            if let Err(error) = (ClientConfig { certificate, ..config }).write(&path) {
                text::warn(format!(
                    "the certificate expires on {}, and cannot be renewed: {error:#}",
                    own.expires.date()
                ));
            }
        }
        Ok(client)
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
