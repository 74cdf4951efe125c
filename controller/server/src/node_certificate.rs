//! Decides what a connected node is sent about its certificate and the authorities.

use std::sync::Arc;

use stoker_model::protocol::ToNode;
use stoker_pki::{Caller, Trust};

pub struct NodeCertificate {
    /// The latest that the node has shown or has been sent.
    pub latest: Caller,
    /// Its agent can take other authorities.
    can_move: bool,
    /// The authorities that it is known to have.
    told: Option<Arc<Trust>>,
}

impl NodeCertificate {
    /// `known` are the authorities that any node has, if they have never changed.
    pub fn new(shown: Caller, can_move: bool, known: Option<Arc<Trust>>) -> Self {
        Self { latest: shown, can_move, told: known }
    }

    /// A node moves only when every controller `accepts_current`, so that it can dial any.
    pub fn next_message(&mut self, trust: &Arc<Trust>, accepts_current: bool) -> anyhow::Result<Option<ToNode>> {
        let is_current = trust.is_of_current(&self.latest);
        let is_told = self.told.as_ref().is_some_and(|told| Arc::ptr_eq(told, trust));
        if self.can_move && !is_told && (is_current || accepts_current) {
            let certificate = (!is_current).then(|| trust.current.renew(&self.latest)).transpose()?;
            certificate.iter().for_each(|pem| self.note(pem));
            self.told = Some(trust.clone());
            return Ok(Some(ToNode::Authorities { pem: trust.pem(), certificate }));
        }
        if !trust.current.is_due(self.latest.expires) {
            return Ok(None);
        }
        let pem = trust.renew_without_moving(&self.latest)?;
        self.note(&pem);
        Ok(Some(ToNode::Certificate(pem)))
    }

    fn note(&mut self, certificate: &str) {
        if let Some(caller) = Caller::of_pem(certificate) {
            self.latest = caller;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use stoker_pki::{Authority, Party};

    use super::*;

    const YEAR: Duration = Duration::from_secs(365 * 86_400);

    /// A rotation, and a certificate from the outgoing authority that is due for renewal.
    fn rotation() -> (Arc<Trust>, Caller) {
        let [old, new] = [(); 2].map(|()| Authority::generate().unwrap());
        let key = rcgen::KeyPair::generate().unwrap();
        let shown = Authority::from_pem(&old, YEAR / 4).unwrap().certify(Party::Node, "n1", "", &key).unwrap();
        let [outgoing, current] = [old, new].map(|pem| Authority::from_pem(&pem, YEAR).unwrap());
        (Arc::new(Trust { current, outgoing: Some(outgoing) }), Caller::of_pem(&shown).unwrap())
    }

    #[test]
    fn a_node_moves_once_and_only_when_every_controller_is_ready() {
        let (trust, shown) = rotation();
        let mut node = NodeCertificate::new(shown, true, None);
        assert!(matches!(node.next_message(&trust, false).unwrap(), Some(ToNode::Certificate(_))));
        assert!(!trust.is_of_current(&node.latest));
        assert!(matches!(
            node.next_message(&trust, true).unwrap(),
            Some(ToNode::Authorities { certificate: Some(_), .. })
        ));
        assert!(trust.is_of_current(&node.latest));
        assert_eq!(node.next_message(&trust, true).unwrap(), None);
    }

    #[test]
    fn an_older_agent_is_renewed_by_the_authority_that_it_knows() {
        let (trust, shown) = rotation();
        let mut node = NodeCertificate::new(shown.clone(), false, None);
        assert!(matches!(node.next_message(&trust, true).unwrap(), Some(ToNode::Certificate(_))));
        assert!(node.latest.authority == shown.authority && node.latest.expires > shown.expires);
    }
}
