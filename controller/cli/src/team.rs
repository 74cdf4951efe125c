//! `operator` and `web`.

use rcgen::{CertificateParams, KeyPair};
use serde_json::{Value as Json, json};
use stoker_client::config::ClientConfig;
use stoker_client::shown::{self, role_word};
use stoker_model::names::{ADMIN, show_labels};
use stoker_proto::operator_list::Operator;
use stoker_proto::{AddOperatorRequest, AddOperatorResponse, Nothing, OperatorRequest, Role};

use super::client::Client;
use super::{Outcome, arguments, fleet, text};

pub async fn operator(mut client: Client, command: arguments::Operator, json: bool) -> Outcome {
    match command {
        arguments::Operator::Add { name, role, select } => {
            let role = match role {
                arguments::Role::Viewer => Role::Viewer,
                arguments::Role::Planner => Role::Planner,
                arguments::Role::Deployer => Role::Deployer,
                arguments::Role::Admin => Role::Admin,
            };
            // Made here, so that the controller never has it.
            let key = KeyPair::generate().map_err(anyhow::Error::from)?;
            let signing_request =
                CertificateParams::default().serialize_request(&key).map_err(anyhow::Error::from)?.der().to_vec();
            let request = AddOperatorRequest {
                name: name.to_string(),
                role: role.into(),
                select: fleet::labels(select)?,
                signing_request,
            };
            let AddOperatorResponse { certificate, authority, addresses } =
                client.api.add_operator(request).await?.into_inner();
            let config = ClientConfig { addresses, certificate, authority, key: key.serialize_pem() }.text()?;
            text::say(format!(
                "This is the only copy. {name} keeps it, readable by nobody else, as ~/.config/stoker/config.toml."
            ));
            if json {
                text::print_json(&json!({"name": name, "role": role_word(role), "config": config}))
            } else {
                text::print(config.trim_end())
            }
        }
        arguments::Operator::List => {
            let operators = client.api.list_operators(Nothing {}).await?.into_inner().operators;
            if json {
                return text::print_json(&operators.iter().map(operator_json).collect());
            }
            let row = |operator: &Operator| {
                let nodes = if operator.select.is_empty() { "all".into() } else { show_labels(&operator.select) };
                let expires = operator.expires_at.map(shown::time).unwrap_or_default();
                format!("{}\t{}\t{nodes}\t{}\t{expires}", operator.name, role_word(operator.role()), operator.added_by)
            };
            text::print(text::table(
                ["NAME\tROLE\tNODES\tADDED BY\tEXPIRES".into()].into_iter().chain(operators.iter().map(row)),
            ))
        }
        arguments::Operator::Revoke { name } => {
            client.api.revoke_operator(OperatorRequest { name: name.to_string() }).await?;
            match &*name {
                _ if json => text::print_json(&json!({"revoked": name})),
                ADMIN => text::print(
                    "Revoked every copy of admin.toml. The server has written a new one in its state folder.",
                ),
                _ => text::print(format!("Revoked {name}. The runs that it has started go on.")),
            }
        }
    }
}

fn operator_json(operator: &Operator) -> Json {
    let Operator { name, select, added_by, expires_at, .. } = operator;
    json!({"name": name, "role": role_word(operator.role()), "select": select, "added_by": added_by, "expires_at": expires_at.map(shown::time)})
}

pub async fn web(mut client: Client, json: bool) -> Outcome {
    let link = client.api.sign_in(Nothing {}).await?.into_inner();
    if json {
        return text::print_json(&json!({"url": link.url, "expires_at": shown::time(link.expires_at)}));
    }
    text::say(format!("This link works once, until {}.", shown::time(link.expires_at)));
    text::print(link.url)
}
