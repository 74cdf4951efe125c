//! The operators, and their roles.

use std::collections::BTreeMap;

use stoker_model::names::{ADMIN, Labels};
use stoker_model::problem::suggestion;
use stoker_scheduler::{AUTOMATIC, Refusal};

/// Each may do all that the one before it may.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Role {
    Viewer,
    Planner,
    Deployer,
    Admin,
}

#[derive(Clone, Debug)]
pub struct Operator {
    pub name: String,
    /// Its certificates carry this, so those of a revoked operator do not pass for a later one of its name.
    pub id: String,
    pub role: Role,
    /// It is confined to the nodes with these labels.
    pub select: Labels,
    pub added_by: String,
    /// The last event from before it was added.
    pub since: i64,
    /// Of the latest certificate that it has been given at first, or has shown.
    pub expires_at: Option<i64>,
    /// The name of the authority whose certificate it was given or has last shown. It is kept up only during a rotation.
    pub authority: String,
}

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
            authority: String::new(),
        }
    }
}

/// The default has nobody, not even `admin`.
#[derive(Clone, Default)]
pub struct Team(BTreeMap<String, Operator>);

impl Team {
    /// Until it is first revoked, `admin` has no record and no id.
    pub(crate) fn new(stored: Vec<Operator>) -> Self {
        let operators = [Operator::admin(String::new())].into_iter().chain(stored);
        Self(operators.map(|operator| (operator.name.clone(), operator)).collect())
    }

    pub fn operators(&self) -> impl Iterator<Item = &Operator> {
        self.0.values()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Operator> {
        self.0.get(name)
    }

    pub fn recognise(&self, name: &str, id: &str) -> Result<&Operator, Refusal> {
        let known = self.get(name).filter(|operator| operator.id == id);
        known.ok_or_else(|| {
            Refusal::Denied(format!("the certificate of {name} has been revoked; ask an admin for a new one"))
        })
    }

    pub(crate) fn add(&mut self, operator: Operator) -> Result<(), Refusal> {
        let name = &operator.name;
        let objection = if name == ADMIN || name == AUTOMATIC {
            format!("the name {name} is the controller's own; pick another")
        } else if self.0.contains_key(name) {
            format!("there is an operator {name} already; to change its role or its file, revoke it first")
        } else if operator.role == Role::Admin && !operator.select.is_empty() {
            "an admin cannot be confined, since it can change labels and operators".into()
        } else {
            self.0.insert(name.clone(), operator);
            return Ok(());
        };
        Err(Refusal::Invalid(objection))
    }

    pub(crate) fn revoke(&mut self, name: &str, fresh_id: String) -> Result<(), Refusal> {
        if self.0.remove(name).is_none() {
            return Err(Refusal::Unknown(format!("there is no operator {name}{}", suggestion(name, self.0.keys()))));
        }
        if name == ADMIN {
            self.0.insert(name.into(), Operator::admin(fresh_id));
        }
        Ok(())
    }

    pub(crate) fn renew(&mut self, operator: Operator) -> Result<(), Refusal> {
        self.recognise(&operator.name, &operator.id)?;
        self.0.insert(operator.name.clone(), operator);
        Ok(())
    }
}
