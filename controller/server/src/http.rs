//! The controller as an HTTP client, for feeds and webhooks.

use std::time::Duration;

use ureq::http::Uri;

/// For a whole request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub fn is_url(text: &str) -> bool {
    let has_host = |uri: &Uri| uri.host().is_some_and(|host| !host.is_empty());
    text.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")) && has_host(&uri))
}

/// With `***` for its user and password.
pub fn shown(url: &str) -> String {
    let authority =
        url.parse::<Uri>().ok().and_then(|uri| uri.authority().map(ToString::to_string)).unwrap_or_default();
    authority.rsplit_once('@').map_or(url.into(), |(credentials, _)| url.replacen(credentials, "***", 1))
}

/// It blocks. It trusts the machine's certificate authorities, and no redirect leads it from https to http.
pub fn client(url: &str, redirects: u32) -> ureq::Agent {
    stoker_io::http::client(REQUEST_TIMEOUT)
        .https_only(url.parse::<Uri>().is_ok_and(|uri| uri.scheme_str() == Some("https")))
        .max_redirects(redirects)
        .build()
        .new_agent()
}

/// Only a status from 200 to 299 is a success.
pub fn succeeded<T>(answer: Result<ureq::http::Response<T>, ureq::Error>) -> Result<T, String> {
    let response = answer.map_err(|error| error.to_string())?;
    if response.status().is_success() {
        Ok(response.into_body())
    } else {
        Err(format!("it answered {}", response.status()))
    }
}
