//! `serve`.

use std::time::Duration;

use stoker_client::address;
use stoker_client::config::{PORT, WEB_PORT};
use stoker_client::options::{Machines, ServerOptions, WebOptions};

use super::server::Server;
use super::settings::Settings;
use super::{Failure, Outcome, arguments};

const PACKAGES: &str = "/usr/share/stoker/packages";
const CERTIFICATE_LIFETIME: Duration = Duration::from_secs(365 * 86_400);

pub async fn serve<S: Server>(arguments: arguments::Serve) -> Outcome {
    stoker_logging::init();
    let settings = Settings::new(arguments.state)?;
    let given = settings.fill_in(arguments.options);
    if given.web.is_none() && (given.web_certificate.is_some() || given.web_url.is_some()) {
        return Err(Failure::BadInput("--web-certificate and --web-url need --web".into()));
    }
    let listening = |option: &str, text: &str, port| {
        address::listening(text, port).map_err(|cause| Failure::BadInput(format!("{option} {text}: {cause}")))
    };
    let web = given.web.map(|address| listening("--web", &address, WEB_PORT)).transpose()?;
    let listen = listening("--listen", &given.listen.unwrap_or(PORT.to_string()), PORT)?;
    let database = settings.database::<S>()?;
    let options = ServerOptions {
        listen,
        web: web.map(|listen| WebOptions { listen, certificate: given.web_certificate, url: given.web_url }),
        state_dir: settings.state_dir,
        certificate_life: given.certificate_lifetime.unwrap_or(CERTIFICATE_LIFETIME),
        advertise: given.advertise,
        packages: given.packages.unwrap_or(PACKAGES.into()),
        machines: if arguments.only_this_machine { Machines::OnlyItsOwn } else { Machines::Fleet },
    };
    Ok(S::serve(options, database).await?)
}
