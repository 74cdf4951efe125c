//! How a PostgreSQL server is verified. `sslmode` and `sslrootcert` mean what they mean in libpq, or are refused.
//!
//! sqlx reads both itself, and differently. So they are settled here, and added to the end of the URL, where they
//! override what it and the environment said. sqlx has no authorities of its own: see the crate in `no-roots`.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::memfd::{MFdFlags, memfd_create};
use sqlx::postgres::PgSslMode;
use url::Url;

/// The `sslrootcert` that stands for the system's authorities.
const SYSTEM: &str = "system";

/// Where the server is, from the nearest to the farthest.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Location {
    Socket,
    Loopback,
    OtherMachine,
}

pub(super) fn settle(url: &mut Url, location: Location) -> Result<(), String> {
    let mode = setting(url, &["sslmode", "ssl-mode"], "PGSSLMODE");
    let root = setting(url, &["sslrootcert", "ssl-root-cert", "ssl-ca"], "PGSSLROOTCERT");
    let mode = choose_mode(mode.as_deref(), root.as_deref(), location)?;
    url.query_pairs_mut().append_pair("sslmode", mode);
    if mode == "verify-full" && root.is_none_or(|root| root == SYSTEM) {
        let file = SYSTEM_ROOTS.as_ref().map_err(|error| format!("cannot gather the system's authorities: {error}"))?;
        url.query_pairs_mut().append_pair("sslrootcert", &format!("/proc/self/fd/{}", file.as_raw_fd()));
    }
    Ok(())
}

/// The last value in the URL under any of the names, or else the variable's. An empty value counts as none.
fn setting(url: &Url, names: &[&str], variable: &str) -> Option<String> {
    let in_url = url.query_pairs().filter(|(name, _)| names.contains(&&**name)).last();
    let value = in_url.map(|(_, value)| value.into_owned()).or_else(|| std::env::var(variable).ok());
    value.filter(|value| !value.is_empty())
}

/// The `sslmode` to give sqlx.
fn choose_mode(mode: Option<&str>, root: Option<&str>, location: Location) -> Result<&'static str, String> {
    let parse = |mode: &str| mode.parse().map_err(|_| format!("there is no sslmode `{mode}`"));
    let refusal = match (mode.map(parse).transpose()?, root) {
        (None, _) if location == Location::Socket => return Ok("prefer"),
        (None, _) if location == Location::OtherMachine => return Ok("verify-full"),
        (None | Some(PgSslMode::VerifyFull), Some(SYSTEM)) | (Some(PgSslMode::VerifyFull), _) => {
            return Ok("verify-full");
        }
        (Some(_), Some(SYSTEM)) => "sslrootcert=system needs sslmode=verify-full",
        (Some(PgSslMode::Disable), _) => return Ok("disable"),
        (None | Some(PgSslMode::Prefer), None) => return Ok("prefer"),
        (Some(PgSslMode::Require), None) => return Ok("require"),
        (None | Some(PgSslMode::Require | PgSslMode::VerifyCa), Some(_)) => return Ok("verify-ca"),
        (Some(PgSslMode::VerifyCa), None) => {
            "sslmode=verify-ca needs sslrootcert=FILE, since anybody can get a certificate from the system's authorities; add it, or use verify-full"
        }
        (Some(PgSslMode::Prefer), Some(_)) => {
            "sslmode=prefer would not verify the server against sslrootcert (or $PGSSLROOTCERT); use verify-full or verify-ca"
        }
        (Some(PgSslMode::Allow), _) => "sslmode=allow is not supported; use verify-full, prefer or disable",
    };
    Err(refusal.into())
}

/// The system's authorities as PEM. sqlx takes only a path from a URL, so they are in a file in memory.
static SYSTEM_ROOTS: LazyLock<std::io::Result<File>> = LazyLock::new(|| {
    let mut file = File::from(memfd_create("system-roots", MFdFlags::MFD_CLOEXEC)?);
    let found = rustls_native_certs::load_native_certs();
    for error in found.errors {
        tracing::warn!("cannot read some of the system's authorities: {error}");
    }
    for certificate in found.certs {
        // One certificate that rustls cannot use would make sqlx refuse the whole file.
        if rustls::RootCertStore::empty().add(certificate.clone()).is_ok() {
            let text = BASE64_STANDARD.encode(certificate);
            writeln!(file, "-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----")?;
        }
    }
    Ok(file)
});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_certificate_is_checked_against_or_the_combination_is_refused() {
        // Without a root, with a file, and with the system's.
        let cases = [
            (None, Location::Socket, "prefer prefer prefer"),
            (None, Location::Loopback, "prefer verify-ca verify-full"),
            (None, Location::OtherMachine, "verify-full verify-full verify-full"),
            (Some("disable"), Location::OtherMachine, "disable disable refused"),
            (Some("allow"), Location::OtherMachine, "refused refused refused"),
            (Some("prefer"), Location::OtherMachine, "prefer refused refused"),
            (Some("require"), Location::OtherMachine, "require verify-ca refused"),
            (Some("verify-ca"), Location::OtherMachine, "refused verify-ca refused"),
            (Some("verify-full"), Location::Loopback, "verify-full verify-full verify-full"),
            (Some("verify_full"), Location::Loopback, "refused refused refused"),
        ];
        for (mode, location, expected) in cases {
            let chosen = [None, Some("ca.pem"), Some(SYSTEM)].map(|root| choose_mode(mode, root, location));
            assert_eq!(chosen.map(|mode| mode.unwrap_or("refused")).join(" "), expected, "{mode:?} {location:?}");
        }
    }
}
