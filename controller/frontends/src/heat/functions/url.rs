//! `make_url`.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Outcome, expected};
use crate::heat::python;
use crate::heat::value::Value;
use crate::heat::version::Version;

const KEYS: [&str; 8] = ["scheme", "username", "password", "host", "port", "path", "query", "fragment"];

/// Those for which Python writes `//` even without a host.
const WITH_HOST: &str = "ftp http gopher nntp telnet imap wais file mms https shttp snews prospero rtsp rtspu rsync svn svn+ssh sftp nfs git git+ssh ws wss";

const WORD: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const HOST: &AsciiSet = &WORD.remove(b':');
const PATH: &AsciiSet = &WORD.remove(b'/');

pub fn make(arguments: &Value, _: Version) -> Outcome {
    if !arguments.map().is_some_and(|map| map.keys().all(|key| key.text().is_some_and(|key| KEYS.contains(&key)))) {
        return Err(format!("it takes only {}", KEYS.join(", ")));
    }
    let text = |key| {
        arguments
            .get(key)
            .map_or(Ok(""), |value| value.text().ok_or_else(|| expected(&format!("text as `{key}`"), value)))
    };
    let quote = |text: &str, kept| utf8_percent_encode(text, kept).to_string();
    let after = |mark: &str, text: String| if text.is_empty() { text } else { format!("{mark}{text}") };

    let scheme = text("scheme")?;
    let host = text("host")?;
    if scheme.contains(':') {
        return Err("a scheme has no `:`".into());
    }
    let user = quote(text("username")?, WORD) + &after(":", quote(text("password")?, WORD));
    let host = quote(host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host), HOST);
    let port = arguments.get("port");
    if port.is_some_and(|port| !python::integer(port).is_some_and(|port| (1..=65535).contains(&port))) {
        return Err("the port must be from 1 to 65535".into());
    }
    let place = [
        if user.is_empty() { user } else { user + "@" },
        if host.contains(':') { format!("[{host}]") } else { host },
        after(":", port.map(python::text).unwrap_or_default()),
    ]
    .concat();

    let mut url = quote(text("path")?, PATH);
    if !place.is_empty() || (WITH_HOST.split(' ').any(|known| known == scheme) && !url.starts_with("//")) {
        url = format!("//{place}{}{url}", if url.is_empty() || url.starts_with('/') { "" } else { "/" });
    }
    let query = arguments
        .get("query")
        .map(|query| query.map().ok_or_else(|| expected("a map as `query`", query)))
        .transpose()?;
    let field = |value: &Value| quote(&python::text(value), PATH).replace("%20", "+");
    let query: Vec<_> =
        query.into_iter().flatten().map(|(key, value)| format!("{}={}", field(key), field(value))).collect();
    let scheme = if scheme.is_empty() { String::new() } else { format!("{scheme}:") };
    Ok([scheme, url, after("?", query.join("&")), after("#", quote(text("fragment")?, PATH))].concat().into())
}
