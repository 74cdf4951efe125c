//! Operators, as admins add, list and revoke them.

use stoker_client::shown;
use stoker_engine::Command;
use stoker_engine::team::{Operator, Role};
use stoker_model::names::{ADMIN, OperatorName, show_labels};
use stoker_model::random;
use stoker_pki::Party;
use stoker_proto::{AddOperatorRequest, AddOperatorResponse, OperatorList, operator_list};
use tokio::sync::watch;
use tonic::Status;

use super::access::{Audit, Call};
use super::admin_file::AdminFile;
use super::authorities::Authorities;
use super::cluster::Roster;
use super::engine::Engine;
use super::status::{check_labels, internal, invalid};
use super::tls;

const ROLES: [(stoker_proto::Role, Role); 4] = [
    (stoker_proto::Role::Viewer, Role::Viewer),
    (stoker_proto::Role::Planner, Role::Planner),
    (stoker_proto::Role::Deployer, Role::Deployer),
    (stoker_proto::Role::Admin, Role::Admin),
];

fn fresh_id() -> Result<String, Status> {
    random::<16>().map(hex::encode).map_err(internal)
}

pub fn show(operator: &Operator) -> operator_list::Operator {
    let Operator { name, role, select, added_by, expires_at, .. } = operator.clone();
    let role = ROLES.iter().find(|(_, known)| *known == role).map_or(0, |(shown, _)| (*shown).into());
    operator_list::Operator { name, role, select, added_by, expires_at }
}

#[derive(Clone)]
pub struct Team {
    pub engine: Engine,
    pub audit: Audit,
    pub authorities: Authorities,
    pub roster: watch::Receiver<Roster>,
    pub admin_file: AdminFile,
}

impl Team {
    pub async fn add(&self, call: &Call, request: AddOperatorRequest) -> Result<AddOperatorResponse, Status> {
        let name: OperatorName = request.name.parse().map_err(invalid)?;
        let (_, role) =
            ROLES.into_iter().find(|(role, _)| *role == request.role()).ok_or_else(|| invalid("name a role"))?;
        check_labels(&request.select)?;
        let key = tls::requested_key(&request.signing_request)?;
        let id = fresh_id()?;
        let trust = self.authorities.trust();
        let certificate = trust.current.certify(Party::Operator, &name, &id, &key).map_err(internal)?;
        let detail = format!("{} {}", shown::role_word(request.role()), show_labels(&request.select));
        let added_by = call.operator.name.clone();
        let expires_at = Some(trust.current.expiry().unix_timestamp() * 1000);
        let operator = Operator {
            name: name.to_string(),
            id,
            role,
            select: request.select,
            added_by,
            since: 0,
            expires_at,
            authority: trust.current.name.clone(),
        };
        self.audit.change(call, detail.trim_end(), Command::AddOperator(operator)).await?;
        Ok(AddOperatorResponse {
            certificate,
            authority: trust.pem(),
            addresses: self.roster.borrow().addresses_for(&name),
        })
    }

    pub fn list(&self) -> OperatorList {
        OperatorList { operators: self.engine.operators().iter().map(show).collect() }
    }

    pub async fn revoke(&self, call: &Call, name: String) -> Result<(), Status> {
        let is_admin = name == ADMIN;
        let fresh = fresh_id()?;
        self.audit.change(call, "", Command::RevokeOperator { name, fresh_id: fresh.clone() }).await?;
        if is_admin { self.admin_file.write(&fresh).map_err(internal) } else { Ok(()) }
    }
}
