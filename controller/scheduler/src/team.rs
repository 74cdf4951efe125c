//! The operators, and their roles.

use std::collections::BTreeMap;
use std::sync::Arc;

use stoker_model::names::Labels;
use stoker_model::problem::suggestion;

use super::records::Record;
pub use super::records::{Operator, Role};
use super::{Refusal, Scheduler};

/// The operator of the server's own `admin.toml`. It is always there, so nobody can be locked out.
pub const ADMIN: &str = "admin";

/// What the history calls the controller itself.
pub(super) const AUTOMATIC: &str = "stoker";

impl Operator {
    fn admin(id: String) -> Self {
        Self {
            name: ADMIN.into(),
            id,
            role: Role::Admin,
            select: Labels::new(),
            added_by: String::new(),
            since: 0,
            expires_at: None,
        }
    }
}

/// The default has nobody, not even `admin`.
#[derive(Clone, Default)]
pub struct Team(BTreeMap<String, Operator>);

impl Team {
    /// Until it is first revoked, `admin` has no record and no id.
    pub(super) fn new(stored: Vec<Operator>) -> Self {
        let operators = [Operator::admin(String::new())].into_iter().chain(stored);
        Self(operators.map(|operator| (operator.name.clone(), operator)).collect())
    }

    pub fn operators(&self) -> impl Iterator<Item = &Operator> {
        self.0.values()
    }

    pub fn recognise(&self, name: &str, id: &str) -> Result<&Operator, Refusal> {
        let known = self.0.get(name).filter(|operator| operator.id == id);
        known.ok_or_else(|| {
            Refusal::Denied(format!("the certificate of {name} has been revoked; ask an admin for a new one"))
        })
    }
}

impl Scheduler {
    /// It is another `Arc` after each change.
    pub fn team(&self) -> &Arc<Team> {
        &self.world.team
    }

    pub fn add_operator(&mut self, operator: Operator) -> Result<(), Refusal> {
        let name = &operator.name;
        if self.team().0.contains_key(name) || name == AUTOMATIC {
            return Err(Refusal::Invalid(match &**name {
                ADMIN | AUTOMATIC => format!("the name {name} is the controller's own; pick another"),
                _ => format!("there is an operator {name} already; to change its role or its file, revoke it first"),
            }));
        }
        if operator.role == Role::Admin && !operator.select.is_empty() {
            return Err(Refusal::Invalid(
                "an admin cannot be confined, since it can change labels and operators".into(),
            ));
        }
        self.keep_operator(Operator { since: self.last_event(), ..operator });
        Ok(())
    }

    /// `admin` is not removed, but gets the `fresh` id.
    pub fn revoke_operator(&mut self, name: &str, fresh: String) -> Result<(), Refusal> {
        if !self.team().0.contains_key(name) {
            return Err(Refusal::Unknown(format!(
                "there is no operator {name}{}",
                suggestion(name, self.team().0.keys())
            )));
        }
        if name == ADMIN {
            self.keep_operator(Operator::admin(fresh));
        } else {
            Arc::make_mut(&mut self.world.team).0.remove(name);
            self.world.store(Record::Operator(name.into(), None));
        }
        Ok(())
    }

    pub fn operator_renewed(&mut self, operator: Operator, expires_at: i64) {
        if self.team().recognise(&operator.name, &operator.id).is_ok() {
            self.keep_operator(Operator { expires_at: Some(expires_at), ..operator });
        }
    }

    fn keep_operator(&mut self, operator: Operator) {
        self.world.store(Record::Operator(operator.name.clone(), Some(operator.clone())));
        Arc::make_mut(&mut self.world.team).0.insert(operator.name.clone(), operator);
    }
}
