//! A link's code works once, and gives the browser a pass. A pass is signed and not stored, so a page that is left on
//! a screen stays signed in through a restart.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use stoker_model::{digest, random, wall_clock};
use stoker_pki::Caller;
use stoker_proto::SignInLink;
use tonic::Status;

use crate::status::internal;

const LINK_LIFE: Duration = Duration::from_secs(5 * 60);

/// In milliseconds. An open page asks for a new pass long before that.
const PASS_LIFE: i64 = 12 * 3_600_000;

pub struct Sessions {
    key: hmac::Key,
    /// By the digest of their code.
    links: Mutex<HashMap<String, (Holder, Instant)>>,
}

/// Whose a link or a pass is.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Holder {
    pub name: String,
    pub id: String,
    /// The name of the authority of the certificate that asked for the link.
    pub authority: String,
    /// When the certificate expires that asked for the link.
    until: i64,
}

impl Sessions {
    pub fn new(storage_key: &str) -> Self {
        let key = digest::of(format!("web passes {storage_key}"));
        Self { key: hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), links: Mutex::default() }
    }

    /// `page` is the address of the web page.
    pub fn link(&self, page: &str, caller: &Caller) -> Result<SignInLink, Status> {
        let code = BASE64_URL_SAFE_NO_PAD.encode(random::<24>().map_err(internal)?);
        let holder = Holder {
            name: caller.name.clone(),
            id: caller.id.clone(),
            authority: caller.authority.clone(),
            until: caller.expires.unix_timestamp() * 1000,
        };
        self.offer(&code, holder, Instant::now());
        // A browser sends what follows `#` to no server, so it is in no proxy's log and no preview uses it up.
        Ok(SignInLink {
            url: format!("{page}#/sign-in/{code}"),
            expires_at: wall_clock() + LINK_LIFE.as_millis() as i64,
        })
    }

    fn offer(&self, code: &str, holder: Holder, now: Instant) {
        let mut links = self.links.lock();
        links.retain(|_, (_, end)| *end > now);
        links.insert(digest::of(code), (holder, now + LINK_LIFE));
    }

    pub fn redeem(&self, code: &str, now: Instant) -> Option<Holder> {
        let (holder, end) = self.links.lock().remove(&digest::of(code))?;
        (now < end).then_some(holder)
    }

    pub fn pass(&self, holder: &Holder, now: i64) -> String {
        let claim = serde_json::json!([holder, holder.until.min(now + PASS_LIFE)]).to_string();
        [claim.as_bytes(), hmac::sign(&self.key, claim.as_bytes()).as_ref()]
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part))
            .join(".")
    }

    pub fn verify(&self, pass: &str, now: i64) -> Option<Holder> {
        let (claim, signature) = pass.split_once('.')?;
        let claim = BASE64_URL_SAFE_NO_PAD.decode(claim).ok()?;
        hmac::verify(&self.key, &claim, &BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?).ok()?;
        let (holder, end): (Holder, i64) = serde_json::from_slice(&claim).ok()?;
        (now < end).then_some(holder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sessions(key: &str) -> (Sessions, Holder) {
        let holder = Holder { name: "vera".into(), id: "1".into(), authority: "first".into(), until: 2 * PASS_LIFE };
        (Sessions::new(key), holder)
    }

    #[test]
    fn a_link_works_once_and_not_after_its_time() {
        let (sessions, holder) = sessions("a");
        let now = Instant::now();
        for code in ["early", "late"] {
            sessions.offer(code, holder.clone(), now);
        }
        let redeemed = [("early", now), ("early", now), ("late", now + LINK_LIFE), ("other", now)]
            .map(|(code, at)| sessions.redeem(code, at));
        assert_eq!(redeemed, [Some(holder), None, None, None]);
    }

    #[test]
    fn a_pass_ends_with_its_time_or_its_certificate_and_cannot_be_altered() {
        let (own, holder) = sessions("a");
        let (other, _) = sessions("b");
        let first = own.pass(&holder, 0);
        let last = own.pass(&holder, holder.until - 1);
        assert_eq!(own.verify(&first, PASS_LIFE - 1), Some(holder.clone()));
        let spliced = format!("{}.{}", last.split('.').next().unwrap(), first.split('.').nth(1).unwrap());
        assert_eq!(
            [
                own.verify(&first, PASS_LIFE),
                own.verify(&last, holder.until),
                other.verify(&first, 0),
                own.verify(&spliced, 0)
            ],
            [None, None, None, None]
        );
    }
}
