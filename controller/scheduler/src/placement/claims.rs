//! Finds two steps that claim the same thing on a node.

use std::fmt;

use foldhash::HashMap;
use stoker_model::step::Claim;

#[derive(Clone, Copy, PartialEq)]
pub struct Owner<'a> {
    pub stack: &'a str,
    pub step: &'a str,
}

impl fmt::Display for Owner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the step {} of {}", self.step, self.stack)
    }
}

/// The claims on one node.
#[derive(Default)]
pub struct Register<'a>(HashMap<&'a str, Vec<(Owner<'a>, &'a Claim)>>);

impl<'a> Register<'a> {
    /// Adds claims that are already granted.
    pub fn grant(&mut self, owner: Owner<'a>, claims: &'a [Claim]) {
        claims.iter().for_each(|claim| self.0.entry(claim.subject()).or_default().push((owner, claim)));
    }

    /// Adds claims, unless one clashes with another. The error is a message that names both owners.
    pub fn apply(&mut self, owner: Owner<'a>, claims: &'a [Claim], node: &str) -> Result<(), String> {
        for claim in claims {
            let known = self.0.entry(claim.subject()).or_default();
            if let Some((other, why)) = known.iter().find_map(|(other, theirs)| Some((other, claim.clash(theirs)?))) {
                return Err(match *other == owner {
                    true => format!("{owner} has {claim} twice, as among its files and as a service's"),
                    false => format!("{other} and {owner} both claim {claim} on {node}{why}"),
                });
            }
            known.push((owner, claim));
        }
        Ok(())
    }
}
