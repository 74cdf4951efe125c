//! `serve`.

use stoker_client::address;
use stoker_client::config::{PORT, WEB_PORT};
use stoker_client::options::{Machines, ServerOptions, WebOptions};

use super::server::Server;
use super::{Failure, Outcome, arguments};

pub async fn serve<S: Server>(given: arguments::Serve) -> Outcome {
    stoker_logging::init();
    let listening = |option: &str, text: &str, port| {
        address::listening(text, port).map_err(|cause| Failure::BadInput(format!("{option} {text}: {cause}")))
    };
    let web = given.web.map(|address| listening("--web", &address, WEB_PORT)).transpose()?;
    let listen = listening("--listen", &given.listen, PORT)?;
    let database = database::<S>(&given.state)?;
    let options = ServerOptions {
        listen,
        web: web.map(|listen| WebOptions { listen, certificate: given.web_certificate, url: given.web_url }),
        state_dir: given.state.folder(),
        certificate_life: given.certificate_lifetime,
        advertise: given.advertise,
        packages: given.packages,
        machines: if given.only_this_machine { Machines::OnlyItsOwn } else { Machines::Fleet },
    };
    Ok(S::serve(options, database).await?)
}

pub fn database<S: Server>(state: &arguments::State) -> Outcome<Option<S::Database>> {
    let given = state.database().map_err(Failure::BadInput)?;
    given.map(S::database).transpose().map_err(|cause| Failure::BadInput(format!("--database: {cause}")))
}
