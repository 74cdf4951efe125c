//! `serve`.

use super::{Failure, Outcome, arguments};
use crate::config::{PORT, WEB_PORT};
use crate::server::{self, web};

pub async fn serve(options: arguments::Serve) -> Outcome {
    stoker_logging::init();
    let listening = |option: &str, text: &str, port| {
        server::listening(text, port).map_err(|cause| Failure::BadInput(format!("{option} {text}: {cause}")))
    };
    let web = options.web.map(|address| listening("--web", &address, WEB_PORT)).transpose()?;
    Ok(server::serve(server::Options {
        listen: listening("--listen", &options.listen, PORT)?,
        web: web.map(|listen| web::Options { listen, certificate: options.web_certificate, url: options.web_url }),
        database: options.state.database().map_err(Failure::BadInput)?,
        state_dir: options.state.folder(),
        certificate_life: options.certificate_lifetime,
        advertise: options.advertise,
        packages: options.packages,
    })
    .await?)
}
