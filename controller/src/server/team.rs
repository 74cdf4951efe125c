//! Operators, as admins add, list and revoke them.

use stoker_model::names::{self, OperatorName, show_labels};
use stoker_proto::{AddOperatorRequest, AddOperatorResponse, OperatorList, operator_list};
use stoker_scheduler::team::{ADMIN, Operator, Role};
use tonic::Status;

use super::access::Call;
use super::authority::{Party, requested_key};
use super::{Api, Caller, internal, invalid, random};
use crate::shown;

const ROLES: [(stoker_proto::Role, Role); 3] = [
    (stoker_proto::Role::Viewer, Role::Viewer),
    (stoker_proto::Role::Deployer, Role::Deployer),
    (stoker_proto::Role::Admin, Role::Admin),
];

fn fresh_id() -> Result<String, Status> {
    random::<16>().map(hex::encode).map_err(internal)
}

pub(super) fn show(operator: &Operator) -> operator_list::Operator {
    let Operator { name, role, select, added_by, expires_at, .. } = operator.clone();
    let role = ROLES.iter().find(|(_, known)| *known == role).map_or(0, |(shown, _)| (*shown).into());
    operator_list::Operator { name, role, select, added_by, expires_at }
}

impl Api {
    pub(super) async fn new_operator(
        &self,
        call: Call,
        request: AddOperatorRequest,
    ) -> Result<AddOperatorResponse, Status> {
        let name: OperatorName = request.name.parse().map_err(invalid)?;
        let (_, role) =
            ROLES.into_iter().find(|(role, _)| *role == request.role()).ok_or_else(|| invalid("name a role"))?;
        request.select.iter().try_for_each(|(key, value)| names::check_label(key, value)).map_err(invalid)?;
        let key = requested_key(&request.signing_request)
            .map_err(|error| invalid(format!("the signing request is not valid: {error}")))?;
        let id = fresh_id()?;
        let certificate = self.authority.certify(Party::Operator, &name, &id, &key).map_err(internal)?;
        let detail = format!("{} {}", shown::role_word(request.role()), show_labels(&request.select));
        let added_by = call.operator.name.clone();
        let expires_at = Some(self.authority.expiry().unix_timestamp() * 1000);
        let operator =
            Operator { name: name.to_string(), id, role, select: request.select, added_by, since: 0, expires_at };
        self.change(call, detail.trim_end(), |scheduler| scheduler.add_operator(operator)).await?;
        Ok(AddOperatorResponse {
            certificate,
            authority: self.authority.pem.clone(),
            addresses: self.roster.borrow().addresses_for(&name),
        })
    }

    pub(super) fn operators(&self) -> OperatorList {
        OperatorList { operators: self.engine.published().team.borrow().operators().map(show).collect() }
    }

    pub(super) async fn revoke(&self, call: Call, name: String) -> Result<(), Status> {
        let is_admin = name == ADMIN;
        let fresh = fresh_id()?;
        let id = fresh.clone();
        self.change(call, "", move |scheduler| scheduler.revoke_operator(&name, id)).await?;
        if is_admin { self.keep_admin(&fresh).map_err(internal) } else { Ok(()) }
    }

    /// Only now is it known that the client has kept a renewed certificate.
    pub(super) async fn note_expiry(&self, operator: &Operator, shown: &Caller) {
        let operator = operator.clone();
        let expires_at = shown.expires.unix_timestamp() * 1000;
        if operator.expires_at.is_some_and(|known| known < expires_at) {
            // If it cannot be stored, the next call tries again.
            let _ = self.engine.call(move |scheduler| scheduler.operator_renewed(operator, expires_at)).await;
        }
    }
}
